"""Narrow groups on tensor cores: rows stream through shared memory, past weights that stay in registers."""
