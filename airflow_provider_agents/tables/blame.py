"""Whose fault an error is: one row's, or the whole task's."""

from __future__ import annotations

import enum

from pydantic_ai import ModelAPIError, UnexpectedModelBehavior
from pydantic_ai.exceptions import (
    ModelAuthenticationError,
    ModelNotFoundError,
    ModelQuotaExceededError,
    ModelRateLimitError,
    ModelRequestRejectedError,
    ModelRequestTimeout,
    ModelSchemaTooComplexError,
    ModelTimeoutError,
)

from airflow_provider_agents.runtime.attachments import UnusableFile
from airflow_provider_agents.subagents.node import FATAL

# A provider may send these with any status: no credit and a bad key both come as 400.
_OF_EVERY_ROW = (
    *FATAL,
    ModelAuthenticationError,
    ModelNotFoundError,
    ModelQuotaExceededError,
    ModelRateLimitError,
    ModelSchemaTooComplexError,
)


class RowAlwaysFails(Exception):
    """The error of a request that met a server's error in each batch that it was sent in."""


class Blame(enum.IntEnum):
    """Whose fault an error is. Of several errors, as from fallbacks, the highest counts."""

    ROW = enum.auto()
    REJECTED = enum.auto()
    """The row's, as far as the model's server says."""
    DOUBTFUL = enum.auto()
    """The row's if it stays while other rows pass, and otherwise an outage."""
    TASK = enum.auto()


def blame_for(error: BaseException) -> Blame:
    if isinstance(error, BaseExceptionGroup):
        return max(map(blame_for, error.exceptions))
    if isinstance(error, UnusableFile):
        return Blame.ROW
    if isinstance(error, _OF_EVERY_ROW):
        return Blame.TASK
    if isinstance(error, UnexpectedModelBehavior) or not isinstance(error, ModelAPIError):
        return Blame.ROW
    status = getattr(error, "status_code", 0)
    if isinstance(error, ModelRequestRejectedError) or status in (400, 413, 422):
        return Blame.REJECTED
    if isinstance(error, ModelTimeoutError | ModelRequestTimeout) or status >= 500:
        return Blame.DOUBTFUL
    return Blame.TASK
