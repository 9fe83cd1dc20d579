"""Plain data: a compiled net's launches and buffers, and the GPUs that it can be planned for."""
