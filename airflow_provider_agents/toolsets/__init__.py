"""Toolsets on what Airflow connections reach."""
