"""Stride-1 layers of few channels: all the weights stay on chip, and each patch of input is loaded once."""
