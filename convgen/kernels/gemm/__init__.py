"""Families that compute a general tiled matrix product."""
