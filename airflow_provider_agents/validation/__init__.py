"""Finds the combinations that would break the promise, at parse time and again at run time."""
