"""The commands' arguments. Every `airflow` command loads this, so the commands themselves load lazily."""

from typing import Any

from airflow.cli.cli_config import ARG_OUTPUT, ARG_VERBOSE, ActionCommand, Arg, GroupCommand, lazy_load_command

_ANSWER = (
    Arg(("code",), help="The question's code, from the task log or `airflow agents pending`"),
    Arg(("--approve",), action="store_true", help="Approve the output or the tool call"),
    Arg(("--reject",), action="store_true", help="Reject it. A rejected output fails the task"),
    Arg(("--reason",), metavar="TEXT", help="Why you reject it"),
    Arg(("--changes",), metavar="TEXT", help="Send an output back to the agent with this feedback"),
    Arg(("--edit",), metavar="JSON", help="Approve with these changes, if the task has allow_modifications=True"),
    Arg(("--text",), metavar="TEXT", help="Answer a question that the agent asks in words"),
    Arg(("--reject-row",), metavar="ROW", action="append", help="Approve a table's rows but for this one, as in id=3"),
)
_RUN = (Arg(("dag_id",), help="The Dag"), Arg(("run_id",), help="Its run"))
_MAP_INDEX = Arg(("--map-index",), type=int, default=-1, help="The instance of a mapped task")
_RESET = (*_RUN, Arg(("task_id",), help="The task"), _MAP_INDEX)
_SHOW = (
    *_RUN,
    Arg(("task_id",), nargs="?", help="The task. Without it, the run's cost is totalled by task"),
    _MAP_INDEX,
    Arg(("-o", "--output"), choices=("text", "json"), default="text", help="The format"),
)
_DRY_RUN = Arg(("--dry-run",), action="store_true", help="List what would be removed, and remove nothing")


def get_commands() -> list[Any]:
    commands = [
        ("pending", "questions", "List the questions that agent tasks are waiting on", (ARG_OUTPUT,)),
        ("answer", "questions", "Answer one question", _ANSWER),
        ("show", "show", "Print what an agent task did and cost", _SHOW),
        ("reset", "reset", "Make an agent task's next try start afresh", _RESET),
        ("clean", "clean", "Remove the sandboxes and checkpoints that tasks left behind", (_DRY_RUN,)),
    ]
    subcommands = [
        ActionCommand(name, text, lazy_load_command(f"{__package__}.{module}.{name}"), (*args, ARG_VERBOSE))
        for name, module, text, args in commands
    ]
    return [GroupCommand("agents", "Work with agent tasks", subcommands)]
