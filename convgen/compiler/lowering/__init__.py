"""A graph to a program and its CUDA text."""
