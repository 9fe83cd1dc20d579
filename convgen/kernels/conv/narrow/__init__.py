"""Stride-1 layers that load each patch of input once. The weights stay on chip, or stream past it."""
