"""A run as people read it, on the page and in a terminal."""
