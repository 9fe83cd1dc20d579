"""Families made for one kind of convolution, and `direct`, which takes them all."""
