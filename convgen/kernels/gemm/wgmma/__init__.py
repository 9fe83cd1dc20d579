"""Hopper's general convolution: TMA feeds wgmma, in a persistent kernel whose warps have different jobs."""
