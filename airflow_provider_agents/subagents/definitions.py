"""What a Dag's author declares. Nothing is checked until it is compiled, when the path to a fault is known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import UsageLimits

CONCURRENCY = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class AgentDefinition:
    """An agent of a team.

    :param prompt: Text whose `{field}` placeholders are filled from the input. The default is the input itself.
    :param llm_conn_id: The default is the root's connection, and so is `model_id`.
    :param output_type: A pydantic-ai output type, or the JSON Schema of an object.
    :param toolsets: Toolsets, and names of resources that are toolsets.
    :param usage_limits: Limits for one call. The task's own limits apply to the whole team as well.
    """

    system_prompt: str = ""
    prompt: str | None = None
    llm_conn_id: str | None = None
    model_id: str | None = None
    output_type: Any = str
    toolsets: Sequence[Any] = ()
    usage_limits: UsageLimits | Mapping[str, Any] | None = None
    subagents: Mapping[str, Any] = field(default_factory=dict)
    resources: Mapping[str, Any] = field(default_factory=dict)
    max_concurrent_subagents: int = CONCURRENCY


class ResourceDescriptor:
    """A class, or its import path, and the JSON arguments that the worker builds it with."""

    def __init__(self, clazz: type | str, /, **arguments: Any) -> None:
        self.clazz = clazz
        self.arguments = arguments

    def __repr__(self) -> str:
        return f"ResourceDescriptor({getattr(self.clazz, '__name__', self.clazz)})"


class InternalSubagent(ResourceDescriptor):
    """Describes a child that runs inside the task.

    :param input_type: A pydantic model, dataclass or TypedDict. With no type and no schema, the input is text.
    :param timeout: Seconds after which the caller gets a failed result.
    """

    def __init__(
        self,
        agent: AgentDefinition | None = None,
        *,
        description: str = "",
        input_type: Any = None,
        input_schema: Mapping[str, Any] | str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(
            AgentDefinition,
            agent=agent,
            description=description,
            input_type=input_type,
            input_schema=input_schema,
            timeout=timeout,
        )
