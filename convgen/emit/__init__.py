"""Text from templates: CUDA, the C launcher and a folder's Python."""
