"""For each Airflow process of these tests: at Python's usual threshold, collections are much of its start."""

import gc

gc.set_threshold(50_000, 20, 20)
