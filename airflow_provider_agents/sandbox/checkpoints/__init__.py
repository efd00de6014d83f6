"""Workspaces that are saved with each journal step."""
