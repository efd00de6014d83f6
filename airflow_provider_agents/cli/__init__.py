"""The `airflow agents` commands."""
