"""The record of a run's steps, and replay from it."""
