"""The sandbox backends. Each imports its SDK on first use."""
