"""The check of a person's reply to a question about a table's rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_provider_agents.hitl.edits import InvalidAnswer, OutputEditor, first_of, parsed
from airflow_provider_agents.hitl.questions import Reply
from airflow_provider_agents.values.shown import as_json
from airflow_provider_agents.values.typed import is_as_typed


def checked_changes(
    reply: Reply,
    rows: list[dict[str, Any]],
    editor_of: Callable[[dict[str, Any]], OutputEditor | None],
    mask: Callable[[str], str],
) -> dict[str, Any] | None:
    """Return the edits and the rejections by row. One that is invalid keeps the whole answer from being applied.

    :param editor_of: Returns the editor of a row's output, or None if the row no longer waits.
    """
    by_label = {row["row"].partition("=")[2]: row for row in rows} | {row["row"]: row for row in rows}

    def named(name: Any) -> dict[str, Any]:
        if str(name) not in by_label:
            raise InvalidAnswer(f"the question has no row {name!r}. Name one as it is listed, such as {rows[0]['row']}")
        return by_label[str(name)]

    given = {} if reply.edit is None else parsed(reply.edit)
    if not isinstance(given, dict):
        raise InvalidAnswer(f'the edit must give an output for each row, such as {{"{rows[0]["row"]}": ...}}')
    rejected = [named(name)["row"] for name in reply.rejected_rows]
    reasons = {named(name)["row"]: mask(reason) for name, reason in reply.reasons.items()}
    edits, invalid, faults = {}, [], []
    for row, edit in ((named(name), edit) for name, edit in given.items()):
        if row["row"] in rejected:
            raise InvalidAnswer(f"row {row['row']} is both edited and rejected")
        if editor := editor_of(row):
            try:
                edited = editor.apply(edit)
            except InvalidAnswer as error:
                invalid.append(f"in row {row['row']}, {error}")
                faults += [it | {"row": row["row"]} for it in error.faults or [{"path": [], "text": str(error)}]]
                continue
            if as_json(edited) != row["output"] or not is_as_typed(edited, edit, row["output"]):
                edits[row["row"]] = {"edit": edit, "output": as_json(edited)}
    if invalid:
        raise InvalidAnswer(first_of(invalid), faults)
    changes = {"edits": edits, "rejected": rejected} | ({"reasons": reasons} if reasons else {})
    return changes if edits or rejected else None
