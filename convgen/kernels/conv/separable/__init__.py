"""A depthwise layer with the 1x1 before it, the 1x1 after it, or both, in one kernel."""
