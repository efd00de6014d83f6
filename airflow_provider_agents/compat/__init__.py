"""The Airflow internals in use, differences between versions, and a workaround for pydantic-ai. See tests/compat."""
