"""From a model to its program: the passes, the choice of kernels, and lowering."""
