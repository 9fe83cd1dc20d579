"""Kernel families. Each turns a task into plans: a template, its values, its arguments and its grid."""
