"""From an operator's arguments to a job."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import pydantic_ai
from airflow.sdk import Context, conf
from pydantic_ai import InstrumentationSettings
from pydantic_ai.capabilities import Instrumentation

from airflow_provider_agents import address
from airflow_provider_agents.compat.parsing import plain
from airflow_provider_agents.compat.running import mask
from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.human.questions import Reply
from airflow_provider_agents.job import Job
from airflow_provider_agents.journal.budget import read_limits
from airflow_provider_agents.operators import inputs, outputs
from airflow_provider_agents.subagents import nodes
from airflow_provider_agents.validation.arguments import team_of


def build(task: Any, context: Context, pins: inputs.Pins, reply: Reply | None) -> Job:
    def field(name: str, read: Callable[[Any], Any] = lambda value: value) -> Any:
        return pins.get(name, task._template_of(name), lambda: read(plain(getattr(task, name))))

    def render(template: Any) -> Any:
        return pins.get(f"toolsets:{inputs.key(template)}", template, lambda: task.render_template(template, context))

    team = team_of(vars(task))
    plan = nodes.rendered(team.plan, render)
    # Connections are read first, so that their secrets are known by the time that text is masked.
    conn_id, model_id, fallbacks = field("llm_conn_id"), field("model_id"), field("fallback_conn_ids") or ()
    models = {(None, None): AgentsLLMHook(conn_id, model_id, fallbacks).get_conn()}
    own: Any
    for own in {(child.llm_conn_id, child.model_id) for child in nodes.descendants(plan)} - models.keys():
        models[own] = AgentsLLMHook(own[0] or conn_id, own[1]).get_conn()
    live, capabilities, params = inputs.render_tree(
        [team.live, task.capabilities or (), task.agent_params or {}], render
    )
    tracing = conf.getboolean("traces", "otel_on", fallback=False)
    quiet = InstrumentationSettings(include_content=False, include_binary_content=False) if tracing else None
    pydantic_ai.BANNER_ENABLED = False
    encode = functools.partial(outputs.encode, output_type=task.output_type)
    return Job(
        identity=address.identity(context["ti"]),
        models=models,  # type: ignore[arg-type]
        plan=plan,
        live=live,
        prompt=pins.get("prompt", task._template_of("prompt"), lambda: inputs.read_prompt(task._prompt(context), mask)),
        system_prompt=field("system_prompt", lambda text: mask(str(text or ""))),
        history=inputs.read_history(field("message_history", lambda value: inputs.history_text(value, mask))),
        limits=read_limits(field("usage_limits")),
        output_type=task.output_type,
        capabilities=[*capabilities, _code_mode()] if task.code_mode else capabilities,
        instrumentation=[Instrumentation(settings=quiet)] if quiet else [],
        agent_params=params,
        on_divergence=task.on_divergence,
        keep_transcript=task.keep_transcript,
        review_rounds=task.max_hitl_iterations if task.enable_hitl_review else 0,
        answer_within=task.hitl_timeout,
        reply=reply,
        encode=outputs.encode_plain if task.serialize_output else encode,
    )


def _code_mode() -> Any:
    try:
        from pydantic_ai_harness.code_mode import CodeMode
    except ImportError as error:
        raise AgentConfigError("code_mode=True needs airflow-provider-agents[code-mode].") from error
    return CodeMode(id=None)  # With an id it would record its interpreter's state at every turn.
