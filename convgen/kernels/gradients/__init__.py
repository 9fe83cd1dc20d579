"""Kernels for the gradients of a convolution's parameters. See docs/kernels/weight_grad.md."""
