"""Past runs as the cases of an evaluation, for `airflow agents compare`. It needs the extra `evals`."""
