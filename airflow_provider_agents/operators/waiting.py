"""Putting a question to people, and parking the task until one answers."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk import Context

from airflow_provider_agents.compat.running import SETTLE, Card
from airflow_provider_agents.human.desk import Waiting
from airflow_provider_agents.human.questions import KEY, REPLY_KEY
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.report import Report


@dataclass
class Reviewers:
    card: Card
    assigned_users: Sequence[Any]
    notifiers: Sequence[Callable[[Any], Any]]

    def ask(self, waiting: Waiting, journal: Journal, report: Report, context: Context) -> timedelta | None:
        """Put the question, and return how long to wait for its answer."""
        question = waiting.question
        journal.head.first_question = journal.head.first_question or question.code
        # The last answer goes first: once the question is stored, whatever answer there is counts as sent to it.
        asyncio.run(journal.store.delete(REPLY_KEY, "the last answer"))
        self.card.show(question, self.assigned_users)
        asyncio.run(journal.store.set(KEY, question.model_dump(mode="json"), "the open question"))
        if question.notice:
            report.log.warning("%s", question.notice)
        report.asked(f"{question.subject} [{question.code}]", question.text, question.commands)
        for notifier in self.notifiers if waiting.new else ():
            try:
                copy.copy(notifier)({**context, "agent_question": question})
            except Exception as error:
                report.log.warning("A notifier failed, and the question is open all the same: %r", error)
        return max(question.deadline - datetime.now(UTC), SETTLE) if question.deadline else None
