"""From a job to its pydantic-ai agents."""

from __future__ import annotations

from typing import Any

from pydantic_ai import Agent

from airflow_provider_agents.engine import Engine
from airflow_provider_agents.job import Job
from airflow_provider_agents.subagents.delegation import Delegation
from airflow_provider_agents.subagents.member import Member

_RETRIES = 3


def root_agent(job: Job, root: Member, engine: Engine, toolsets: list[Any]) -> Agent[Any, Any]:
    params = {"name": job.identity["task_id"], **job.agent_params, "output_type": job.output_type}
    params.pop("deps", None)
    extra = params.pop("instructions", None) or []
    instructions = [job.system_prompt, *(extra if isinstance(extra, list | tuple) else [extra])]
    toolsets = [*toolsets, *(params.pop("toolsets", None) or ())]
    capabilities = [*job.capabilities, *(params.pop("capabilities", None) or ()), engine]
    return _agent(job, root, instructions, toolsets, capabilities, params)


def child_agent(job: Job, child: Member, engine: Engine, toolsets: list[Any]) -> Agent[Any, Any]:
    params = {"name": child.scope.agent, "output_type": job.live[f"{child.at}output_type"]}
    return _agent(job, child, [child.scope.journal.mask(child.plan.system_prompt)], toolsets, [engine], params)


def _agent(
    job: Job,
    member: Member,
    instructions: list[Any],
    toolsets: list[Any],
    capabilities: list[Any],
    params: dict[str, Any],
) -> Agent[Any, Any]:
    if not callable(settings := params.get("model_settings") or {}):
        settings = {"cache": True, **settings}
    return Agent(
        job.models[member.plan.llm_conn_id, member.plan.model_id],
        instructions=list(filter(None, instructions)),
        toolsets=[*toolsets, Delegation(member)] if member.plan.subagents else toolsets,
        capabilities=[*job.instrumentation, *capabilities],
        **{"retries": _RETRIES, **params, "model_settings": settings},
    )
