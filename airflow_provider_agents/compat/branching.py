"""Skipping the tasks that a branch did not pick."""

from __future__ import annotations

from typing import Any

from airflow.sdk.bases.skipmixin import SkipMixin


def follow(task: Any, ti: Any, chosen: list[str]) -> None:
    SkipMixin().skip_all_except(ti, chosen)
