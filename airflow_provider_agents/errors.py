"""The provider's errors. Each one says whether Airflow tries the task again."""

from pydantic import ValidationError


class AgentConfigError(ValueError):
    """The task is declared in a way that cannot work. Raised at parse time; found later, it is not retried."""


class SandboxError(Exception):
    """A sandbox operation failed in a way the model can act on, so the model is told."""


class SandboxTerminalError(SandboxError):
    """The sandbox could not be made, or is gone. The try fails and Airflow retries it."""


class JournalError(Exception):
    """A step could not be written to the journal or read back. The try fails and Airflow retries it."""


class SourceError(ConnectionError):
    """A toolset's database, service or storage failed in a way that the model cannot mend. Airflow retries."""


class RunStopped(Exception):
    """Another try would end the same way or repeat work, so the task fails without retries."""


class UnrecordableStep(JournalError, RunStopped):
    """A step finished with a result that the journal cannot hold."""


class Rewound(JournalError):
    """Steps that this process has replayed no longer stand, so it runs the agent from the top."""


class Pause(Exception):
    """Not an error: the run cannot go on yet, and the task gives up its worker."""


def brief(error: BaseException) -> str:
    """Describe an error in one line, and without the input that pydantic would quote."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    where = ".".join(str(part) for part in first["loc"] if not str(part).startswith("<"))
    return ": ".join(filter(None, [where, first["msg"]]))


def described(error: BaseException) -> str:
    """An error as it is stored or shown. pydantic shortens the input that it quotes, which defeats masking."""
    return f"{type(error).__name__}: {brief(error)}"
