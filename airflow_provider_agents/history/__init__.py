"""Journals as people read them: one run, or the cost of many."""
