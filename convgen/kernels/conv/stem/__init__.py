"""A network's first layer: one to four input channels, on tensor cores, from an image in either layout."""
