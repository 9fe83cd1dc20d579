"""Graph rewrites. Each is a pure function in a file of its own; pipeline.py puts them in order."""
