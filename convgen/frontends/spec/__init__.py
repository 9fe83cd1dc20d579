"""A spec, as a TOML file or a dict, to a graph."""
