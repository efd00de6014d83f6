"""What follows from a table task's arguments, and which of them are refused when the Dag is parsed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from airflow.sdk import ObjectStoragePath

from airflow_provider_agents.compat.parsing import is_unmapped_copy
from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.tables.cascade.options import check_cascade
from airflow_provider_agents.tables.checks.options import Accuracy, SpotCheck, check_checks, of_kind
from airflow_provider_agents.tables.packing.rules import check_packing
from airflow_provider_agents.tables.shapes.options import check_deleting, check_shapes
from airflow_provider_agents.tables.shards import Shard
from airflow_provider_agents.tables.sinks.file import ONE_PATH_EACH, require_format
from airflow_provider_agents.tables.sources.files import EachFile
from airflow_provider_agents.validation.arguments import check_arguments
from airflow_provider_agents.validation.types import check_types
from airflow_provider_agents.values.columns import MODEL, PROVENANCE, Layout


def check_table(
    task: Any, arguments: Mapping[str, Any], names: Iterable[str], layout_of: Callable[[Mapping[str, Any]], Layout]
) -> list[tuple[Any, str]]:
    """Raise `AgentConfigError` for what cannot work, and return all that may hold templates, each with its place.

    :param names: Of all the operator's own arguments.
    """
    if must_be_durable(arguments):
        check_types(arguments)
        arguments = {**arguments, "durable": True, "review_when": None}  # Here it is the rows that are reviewed.
    nodes = check_arguments(arguments, is_table=True)
    if isinstance(shard := arguments.get("shard"), int) or (
        isinstance(shard, tuple | list) and all(isinstance(part, int | float) for part in shard)
    ):
        Shard.of(shard)
    unknown = {name for name in names if _may_be_expanded(task, name)}
    check_shapes(arguments, unknown)
    check_deleting(arguments)
    key = output_key(arguments)
    layout = layout_of({**arguments, "explode": arguments.get("explode") and "output_type" not in unknown})
    check_cascade(arguments, nodes, has_its_type="output_type" not in unknown)
    for name, what, columns in (("cascade", "a cascade", [MODEL]), ("provenance", "provenance", PROVENANCE)):
        for taken in {it.lower() for it in (*key, *layout.columns)} & {*columns} if arguments.get(name) else ():
            raise AgentConfigError(f"{what} writes the column {taken}. Rename the field or the key of that name.")
    is_expanded = task.is_mapped and isinstance(task.expand_input.value, dict) and "shard" in unknown
    check_checks(arguments, nodes, may_have_shards=is_expanded or shard is not None)
    accuracies = of_kind(arguments.get("checks"), Accuracy)
    has_database = {"conn_id", "output_conn_id"} & (unknown | {name for name, it in arguments.items() if it})
    if not has_database and any(check.sql and not check.conn_id for check in accuracies):
        raise AgentConfigError("Accuracy needs a conn_id for its sql, since the task has none.")
    _refuse_one_path_for_all(task, arguments)
    _check_file_options(arguments)
    check_packing(arguments)
    if isinstance(path := arguments.get("output_path"), str) and "{" not in path:
        require_format(path)
    source = SimpleNamespace(template_fields=["source"], source=arguments.get("source"))  # It may be an XCom.
    return [*nodes, (source, "source"), *((check, "checks") for check in accuracies)]


def must_be_durable(arguments: Mapping[str, Any]) -> bool:
    waits = (
        arguments.get("batch") is True or arguments.get("review_when") or of_kind(arguments.get("checks"), SpotCheck)
    )
    return bool(waits or arguments.get("cascade"))


def _may_be_expanded(task: Any, name: str) -> bool:
    return task.is_mapped and not (isinstance(task.expand_input.value, dict) and name not in task.expand_input.value)


def _refuse_one_path_for_all(task: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse mapped instances that are sure to have one `output_path`. The sink finds any others."""
    path = arguments.get("output_path")
    if not isinstance(path, str | os.PathLike | ObjectStoragePath) or "{" in str(path):
        return
    if task.is_mapped:
        expanded = task.expand_input.value
        is_shared = isinstance(expanded, dict) and "output_path" not in expanded and set(expanded) != {"shard"}
    else:
        is_in_group = task.get_closest_mapped_task_group() is not None and not is_unmapped_copy(task)
        is_shared = is_in_group and task.shard is None
    if is_shared:
        raise AgentConfigError(f"its mapped instances would replace each other's output_path. {ONE_PATH_EACH}")


def _check_file_options(arguments: Mapping[str, Any]) -> None:
    encoding = arguments.get("encoding", "utf-8")
    try:
        "text".encode(encoding)
    except (LookupError, TypeError):
        raise AgentConfigError(f'encoding must name one, such as "cp1252" or "utf-16", not {encoding!r}.') from None
    sheet = arguments.get("sheet")
    if isinstance(sheet, int):
        raise AgentConfigError(f"sheet takes a sheet's name, not {sheet!r}.")
    has_no_table_files = arguments.get("sql") is not None or isinstance(arguments.get("source"), EachFile)
    if has_no_table_files and (sheet is not None or encoding != "utf-8"):
        raise AgentConfigError("encoding and sheet are for a source of CSV, JSON Lines or Excel files. Drop them.")


def output_key(arguments: Mapping[str, Any]) -> list[str]:
    return column_names(arguments.get("group_by") or arguments.get("key", ()))


def column_names(key: Any) -> list[str]:
    return [key] if isinstance(key, str) else list(key)
