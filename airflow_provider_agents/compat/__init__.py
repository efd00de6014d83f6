"""Every Airflow internal that the provider uses, and every difference between versions. See tests/compat."""
