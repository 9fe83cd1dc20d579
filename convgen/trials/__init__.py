"""Kernels tried on a GPU with seeded data: compared with `direct`, and timed."""
