"""Asking once for each distinct request, within a run and across the runs of a task."""
