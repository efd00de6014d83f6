"""The task log's view of a table: its progress, and the warnings of its rows."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.logs import Logger
from airflow_provider_agents.tables.finished import Finished, Origin
from airflow_provider_agents.tables.journal import TableJournal

_WARNINGS_OF_A_KIND = 100
_LOG_EVERY_SECONDS = 15


class ProgressLogger:
    """A logger of how far a table has come. A line for each step of each row would bury the log."""

    def __init__(self, log: Logger, journal: TableJournal) -> None:
        self._replayed_rows = 0
        self._log = log
        self._journal = journal
        self._warnings: Counter[str] = Counter()
        self._started = self._logged = time.monotonic()

    def for_row(self, label: str) -> Logger:
        return _RowWarnings(self._log, label, self._warnings)

    def count(self, written: Finished) -> None:
        if written.origin is Origin.REPLAYED:
            self._replayed_rows += 1
        elif written.origin is Origin.REUSED:
            progress = self._journal.progress
            progress.reused += 1
            progress.saved += written.usage or Usage()

    def log_if_due(self) -> None:
        if time.monotonic() - self._logged > _LOG_EVERY_SECONDS:
            self.log()

    def log(self) -> None:
        progress = self._journal.progress
        self._logged = time.monotonic()
        spent = progress.with_known_cost(self._journal.spent)
        text = (
            f"{progress.done} of {progress.rows} rows written, {self._replayed_rows} replayed, {progress.errors} with "
            f"errors. Cost so far: {spent.money}."
        )
        ended = progress.done + progress.errors  # Errors are written last.
        if (asked := ended - self._replayed_rows - progress.reused) > 0 and ended < progress.rows:
            seconds_per_row = (self._logged - self._started) / asked
            text += f" Time left: about {timedelta(seconds=round(seconds_per_row * (progress.rows - ended)))}."
        self._log.info("%s", text)


@dataclass
class _RowWarnings:
    """A logger that passes on only a row's warnings, and only so many of each kind over all rows."""

    log: Logger
    label: str
    seen: Counter[str]

    def info(self, message: str, /, *args: Any) -> None:
        pass

    def warning(self, message: str, /, *args: Any) -> None:
        self.seen[message] += 1
        if self.seen[message] <= _WARNINGS_OF_A_KIND:
            self.log.warning("Row %s: %s", self.label, message % args)
