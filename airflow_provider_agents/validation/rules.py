"""The table of refused combinations: anything that resumes a run, with anything whose files do not last."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import Tool
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability, LocalWorkspace, WrapperCapability
from pydantic_ai.toolsets import ApprovalRequiredToolset

from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.sandbox.toolset import SandboxToolset, recipe_of

LASTING_WORKSPACES = ("local", "ssh")
_LASTING_CAPABILITIES = {kind.get_workspace for kind in (AbstractCapability, CombinedCapability, WrapperCapability)}


@dataclass(frozen=True)
class Resumer:
    name: str
    harm: str
    way_out: str

    def refusal(self, what: str) -> AgentConfigError:
        return AgentConfigError(
            f"{self.name} cannot be used with {what}: {self.harm}. "
            f"{self.way_out}, move the sandbox work into its own task, or pass checkpoint=True to SandboxToolset."
        )


FLAGS = {
    "durable": Resumer("durable=True", "a retry would replay its results without its files", "Drop durable=True"),
    "enable_hitl_review": Resumer(
        "enable_hitl_review=True", "a review round would start without its files", "Drop enable_hitl_review=True"
    ),
}
APPROVAL = Resumer("a tool that needs approval", "its files would be gone when the answer comes", "Drop the approval")
LONG_JOB = Resumer("a long external job", "its files would be gone when the task resumes", "Raise free_worker_after")


def flagged(arguments: Mapping[str, Any]) -> list[Resumer]:
    return [resumer for flag, resumer in FLAGS.items() if arguments.get(flag)]


def approvals(nodes: Iterable[tuple[Any, str]]) -> list[Resumer]:
    return [
        replace(APPROVAL, name=f"{APPROVAL.name} (at {path})")
        for node, path in nodes
        if isinstance(node, ApprovalRequiredToolset) or (isinstance(node, Tool) and node.requires_approval)
    ]


def fleeting(nodes: Iterable[tuple[Any, str]]) -> list[str]:
    """Name each node whose files end with the run."""
    found = []
    for node, path in nodes:
        described = isinstance(node, type) and issubclass(node, SandboxToolset)
        if described or (isinstance(node, SandboxToolset) and not recipe_of(node).checkpoint):
            found.append(f"the sandbox at {path}")
        elif isinstance(node, AbstractCapability) and not _lasts(node):
            found.append(f"the sandbox of {type(node).__name__} at {path}")
    return found


def _lasts(capability: AbstractCapability[Any]) -> bool:
    kind = type(capability)
    # The harness's SSHWorkspace, like LocalWorkspace, is a folder on a machine that the run does not own.
    outside = isinstance(capability, LocalWorkspace) or kind.__name__ in ("SSHWorkspace", "BubblewrappedWorkspace")
    return outside or kind.get_workspace in _LASTING_CAPABILITIES
