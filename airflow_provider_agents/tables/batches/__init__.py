"""Sending rows' requests through a provider's batch API, one batch for each turn."""
