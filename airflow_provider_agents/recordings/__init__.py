"""Runs as data: the format of a recording, how one is taken from a journal, and how a run is played from it."""
