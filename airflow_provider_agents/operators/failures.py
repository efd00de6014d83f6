"""Which errors Airflow tries a task again after, and the way out of those that it does not."""

from __future__ import annotations

from typing import Any, Self

from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import ModelAPIError, ModelHTTPError, UnexpectedModelBehavior, UsageLimitExceeded
from pydantic_ai.durable_exec import is_non_retryable
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelContextWindowExceededError
from pydantic_ai.workspaces import WorkspaceError

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.errors import AgentConfigError, JournalDamaged, RunStopped
from airflow_provider_agents.journal.entries import RESET_COMMAND, START_AFRESH
from airflow_provider_agents.models.causes import Cause, classify

# pydantic-ai gives up on these. A new try asks the model again, or has a new sandbox.
_MENDED_BY_A_NEW_TRY = (UnexpectedModelBehavior, WorkspaceError)


class _Final(AirflowFailException):
    """Airflow's exception, as the base of one that is also of its cause's class, which callbacks may look for."""

    __str__ = Exception.__str__

    @classmethod
    def of(cls, cause: BaseException, message: str) -> Self:
        failure = cls.__new__(cls)
        failure.args = (message,)
        vars(failure).update(vars(cause))
        return failure


class _LimitSpent(_Final, UsageLimitExceeded): ...


class _Damaged(_Final, JournalDamaged): ...


class _ContextExceeded(_Final, ModelContextWindowExceededError): ...


class _RequestTooLarge(_Final, ModelHTTPError, ModelContextWindowExceededError): ...  # type: ignore[misc]


def final_failure(error: BaseException, ti: Any, *, limit_is_spent: bool) -> AirflowFailException | None:
    """Return the exception that fails the task without retries, or None if a retry may do better.

    :param limit_is_spent: Whether a usage limit that stopped this try would stop the next.
    """
    if isinstance(error, UsageLimitExceeded):
        way_out = f"A retry would stop at the same limit. Raise usage_limits and clear the task. {START_AFRESH}"
        return _failure(error, ti, way_out, _LimitSpent) if limit_is_spent else None
    if classify(error) is Cause.TOO_LARGE:
        way_out = (
            "The conversation is too long for the model, and a retry would send it again. Shorten the prompt or "
            f"the tools' results, add compaction, or name a larger model. {START_AFRESH}"
        )
        kind = _RequestTooLarge if isinstance(error, ModelHTTPError) else _ContextExceeded
        return _failure(error, ti, way_out, kind if isinstance(error, ModelAPIError) else None)
    if isinstance(error, AgentConfigError | RunStopped):
        return _failure(error, ti, kind=_Damaged if isinstance(error, JournalDamaged) else None)
    members = error.exceptions if isinstance(error, FallbackExceptionGroup) else [error]
    if is_non_retryable(error) and not any(isinstance(member, _MENDED_BY_A_NEW_TRY) for member in members):
        return _failure(error, ti)
    return None


def fill_in_reset_command(error: BaseException, ti: Any) -> None:
    """An error is worded where its task is not known."""
    match error.args:
        case [str(text)] if RESET_COMMAND in text:
            error.args = (text.replace(RESET_COMMAND, TaskIdentity.of(ti).reset_command),)


def _failure(
    error: BaseException, ti: Any, way_out: str = "", kind: type[_Final] | None = None
) -> AirflowFailException:
    text = f"{str(error).rstrip('.')}. {way_out}" if way_out else str(error)
    message = f"Task {ti.task_id!r}: {text}".replace(RESET_COMMAND, TaskIdentity.of(ti).reset_command)
    return kind.of(error, message) if kind else AirflowFailException(message)
