"""What templates and task arguments need of Airflow, for a task that runs with no supervisor."""

from __future__ import annotations

import functools
from typing import Any

from airflow.sdk.definitions.xcom_arg import PlainXComArg
from airflow.sdk.execution_time.context import ConnectionAccessor, MacrosAccessor, VariableAccessor


def accessors() -> dict[str, Any]:
    variables = {"json": VariableAccessor(deserialize_json=True), "value": VariableAccessor(deserialize_json=False)}
    return {"macros": MacrosAccessor(), "var": variables, "conn": ConnectionAccessor()}


@functools.cache
def let_stand_ins_resolve_outputs() -> None:
    """Have a task instance with the method `output_of` give other tasks' outputs.

    Airflow would ask the supervisor for those of a mapped task. A real task instance is served as before.
    """
    airflows_own = PlainXComArg.resolve

    def resolve(self: PlainXComArg, context: Any) -> Any:
        output_of = getattr(type(context["ti"]), "output_of", None)
        return output_of(context["ti"], self.operator, self.key) if output_of else airflows_own(self, context)

    PlainXComArg.resolve = resolve  # type: ignore[method-assign]
