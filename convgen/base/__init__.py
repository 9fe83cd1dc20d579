"""What any part may need: the cache, files and limits."""
