"""All the sandboxes of one task run."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from pydantic_ai import ModelRetry, RunContext, ToolDefinition

from airflow_provider_agents.sandbox.ledger import Ledger
from airflow_provider_agents.sandbox.sandbox import Recipe, Sandbox, export

TAG = "airflow_agents_sandbox"


@dataclass(eq=False)
class Pool:
    """Owns the sandboxes, so that they last for the run and end with it however their toolsets were attached."""

    active: ClassVar[Pool | None] = None
    """Not a context variable: an agent that a tool starts on a thread of its own must be seen too."""

    run_id: str
    ledger: Ledger
    admit: Callable[[Recipe], None]
    """Raises if this task may not have the sandbox."""
    _by_token: dict[str, Sandbox] = field(default_factory=dict)
    _by_tool: dict[str, Sandbox] = field(default_factory=dict)

    async def __aenter__(self) -> Self:
        Pool.active = self
        return self

    async def __aexit__(self, *_: object) -> None:
        if Pool.active is self:
            Pool.active = None
        await asyncio.gather(*(sandbox.close() for sandbox in self.sandboxes))

    @property
    def sandboxes(self) -> list[Sandbox]:
        return list(dict.fromkeys(self._by_token.values()))

    def owns(self, ctx: RunContext[Any]) -> bool:
        return (ctx.run_id or "").startswith(self.run_id)

    def sandbox(self, token: str, recipe: Recipe) -> Sandbox:
        if token not in self._by_token:
            self.admit(recipe)
            self._by_token[token] = Sandbox(recipe, self.ledger)
        return self._by_token[token]

    def keep_in_place(self, tool_defs: list[ToolDefinition]) -> None:
        """Keep a tool on its sandbox when a factory makes its toolset anew at every step."""
        for tool in tool_defs:
            token = (tool.metadata or {}).get(TAG, "")
            if offered := self._by_token.get(token):
                earlier = self._by_tool.get(tool.name, offered)
                same = earlier is offered or _alike(earlier.recipe, offered.recipe)
                self._by_token[token] = self._by_tool[tool.name] = earlier if same else offered

    async def require_exports(self, output: Any) -> Any:
        if problems := "\n".join(filter(None, [await sandbox.export_problems() for sandbox in self.sandboxes])):
            raise ModelRetry(f"The task is not done until these are in the sandbox's working directory:\n{problems}")
        return output

    async def export(self) -> dict[str, str]:
        return await export(self.sandboxes)


def _alike(one: Recipe, other: Recipe) -> bool:
    """Compare backends by class, since one that is made anew may not know how to compare itself."""
    return {**vars(one), "backend": type(one.backend)} == {**vars(other), "backend": type(other.backend)}
