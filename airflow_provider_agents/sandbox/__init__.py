"""Sandboxes: the toolset, the backend contract, and moving files in and out."""
