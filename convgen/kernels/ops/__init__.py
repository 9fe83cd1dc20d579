"""Families for the ops that multiply no matrices."""
