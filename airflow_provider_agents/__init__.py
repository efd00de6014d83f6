"""Run LLM agents as Apache Airflow tasks.

Airflow imports this package in every process, so each name is loaded only when it is first used. Dags should
import from `airflow.providers.agents`, which the Dag processor loads once for all files.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

_MODULES = {
    "A2ASubagent": "hooks.a2a",
    "Accuracy": "tables.checks.options",
    "AgentBranchOperator": "operators.branch",
    "AgentConfigError": "errors",
    "AgentDefinition": "subagents.definitions",
    "AgentOperator": "operators.agent",
    "AgentPlan": "subagents.plan",
    "AgentTableOperator": "operators.table",
    "AirflowDurability": "operators.durability",
    "AskHumanToolset": "hitl.asking",
    "Cascade": "tables.cascade.options",
    "Checkpoint": "sandbox.checkpoints.options",
    "DockerSandboxBackend": "sandbox.backends.docker",
    "EachFile": "tables.sources.files",
    "EmbedTableOperator": "operators.embed",
    "HarnessSandboxBackend": "sandbox.backends.harness",
    "HookToolset": "toolsets.hook",
    "InternalSubagent": "subagents.definitions",
    "JournalError": "errors",
    "KubernetesSandboxBackend": "sandbox.backends.kubernetes.backend",
    "LLMOperator": "operators.llm",
    "LLMRetryPolicy": "operators.retry_policy",
    "LocalSandboxBackend": "sandbox.backends.local",
    "MCPToolset": "toolsets.mcp",
    "ModalSandboxBackend": "sandbox.backends.modal",
    "ObjectStorageToolset": "toolsets.storage",
    "Quote": "values.quotes",
    "Resource": "subagents.setups",
    "ResourceDescriptor": "subagents.definitions",
    "SQLToolset": "toolsets.sql",
    "SandboxBackend": "sandbox.backend",
    "SandboxError": "errors",
    "SandboxSpec": "sandbox.backend",
    "SandboxTerminalError": "errors",
    "SandboxToolset": "sandbox.toolset",
    "SbxSandboxBackend": "sandbox.backends.sbx",
    "SpotCheck": "tables.checks.options",
    "SubagentRequest": "subagents.setups",
    "SubagentResult": "subagents.setups",
    "SubagentSetup": "subagents.setups",
    "agent_branch_task": "decorators.agent",
    "agent_task": "decorators.agent",
    "connection_model": "hooks.model",
    "current_team": "runtime.state",
    "idempotency_key": "journal.tool_step",
    "llm_task": "decorators.agent",
    "unsafe_to_repeat": "journal.calls",
}

if TYPE_CHECKING:
    from airflow_provider_agents.decorators.agent import agent_branch_task as agent_branch_task
    from airflow_provider_agents.decorators.agent import agent_task as agent_task
    from airflow_provider_agents.decorators.agent import llm_task as llm_task
    from airflow_provider_agents.errors import AgentConfigError as AgentConfigError
    from airflow_provider_agents.errors import JournalError as JournalError
    from airflow_provider_agents.errors import SandboxError as SandboxError
    from airflow_provider_agents.errors import SandboxTerminalError as SandboxTerminalError
    from airflow_provider_agents.hitl.asking import AskHumanToolset as AskHumanToolset
    from airflow_provider_agents.hooks.a2a import A2ASubagent as A2ASubagent
    from airflow_provider_agents.hooks.model import connection_model as connection_model
    from airflow_provider_agents.journal.calls import unsafe_to_repeat as unsafe_to_repeat
    from airflow_provider_agents.journal.tool_step import idempotency_key as idempotency_key
    from airflow_provider_agents.operators.agent import AgentOperator as AgentOperator
    from airflow_provider_agents.operators.branch import AgentBranchOperator as AgentBranchOperator
    from airflow_provider_agents.operators.durability import AirflowDurability as AirflowDurability
    from airflow_provider_agents.operators.embed import EmbedTableOperator as EmbedTableOperator
    from airflow_provider_agents.operators.llm import LLMOperator as LLMOperator
    from airflow_provider_agents.operators.retry_policy import LLMRetryPolicy as LLMRetryPolicy
    from airflow_provider_agents.operators.table import AgentTableOperator as AgentTableOperator
    from airflow_provider_agents.runtime.state import current_team as current_team
    from airflow_provider_agents.sandbox.backend import SandboxBackend as SandboxBackend
    from airflow_provider_agents.sandbox.backend import SandboxSpec as SandboxSpec
    from airflow_provider_agents.sandbox.backends.docker import DockerSandboxBackend as DockerSandboxBackend
    from airflow_provider_agents.sandbox.backends.harness import HarnessSandboxBackend as HarnessSandboxBackend
    from airflow_provider_agents.sandbox.backends.kubernetes.backend import (
        KubernetesSandboxBackend as KubernetesSandboxBackend,
    )
    from airflow_provider_agents.sandbox.backends.local import LocalSandboxBackend as LocalSandboxBackend
    from airflow_provider_agents.sandbox.backends.modal import ModalSandboxBackend as ModalSandboxBackend
    from airflow_provider_agents.sandbox.backends.sbx import SbxSandboxBackend as SbxSandboxBackend
    from airflow_provider_agents.sandbox.checkpoints.options import Checkpoint as Checkpoint
    from airflow_provider_agents.sandbox.toolset import SandboxToolset as SandboxToolset
    from airflow_provider_agents.subagents.definitions import AgentDefinition as AgentDefinition
    from airflow_provider_agents.subagents.definitions import InternalSubagent as InternalSubagent
    from airflow_provider_agents.subagents.definitions import ResourceDescriptor as ResourceDescriptor
    from airflow_provider_agents.subagents.plan import AgentPlan as AgentPlan
    from airflow_provider_agents.subagents.setups import Resource as Resource
    from airflow_provider_agents.subagents.setups import SubagentRequest as SubagentRequest
    from airflow_provider_agents.subagents.setups import SubagentResult as SubagentResult
    from airflow_provider_agents.subagents.setups import SubagentSetup as SubagentSetup
    from airflow_provider_agents.tables.cascade.options import Cascade as Cascade
    from airflow_provider_agents.tables.checks.options import Accuracy as Accuracy
    from airflow_provider_agents.tables.checks.options import SpotCheck as SpotCheck
    from airflow_provider_agents.tables.sources.files import EachFile as EachFile
    from airflow_provider_agents.toolsets.hook import HookToolset as HookToolset
    from airflow_provider_agents.toolsets.mcp import MCPToolset as MCPToolset
    from airflow_provider_agents.toolsets.sql import SQLToolset as SQLToolset
    from airflow_provider_agents.toolsets.storage import ObjectStorageToolset as ObjectStorageToolset
    from airflow_provider_agents.values.quotes import Quote as Quote
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
