"""AgentOperator."""

from __future__ import annotations

import asyncio
import functools
import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, ClassVar

from airflow.sdk import BaseOperator, Context, XComArg, serde
from airflow.sdk.exceptions import AirflowFailException, TaskAwaitingInput, TaskDeferred
from pydantic_ai import UsageLimits, UserError

from airflow_provider_agents import address, runner
from airflow_provider_agents.compat.parsing import (
    CheckedPartial,
    plain,
    refuse_default_resources,
    steady,
    steady_defaults,
    with_agent_resources,
)
from airflow_provider_agents.compat.running import Card, mask, threads_may_call_airflow
from airflow_provider_agents.errors import AgentConfigError, JournalError, RunStopped
from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.human.desk import Waiting
from airflow_provider_agents.human.questions import Reply
from airflow_provider_agents.job import Done, Job
from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.journal.journal import Attempt, Journal, mark_succeeded
from airflow_provider_agents.journal.report import Report
from airflow_provider_agents.journal.scope import OnDivergence
from airflow_provider_agents.operators import inputs, jobs, outputs
from airflow_provider_agents.operators.background import Background
from airflow_provider_agents.operators.link import AgentRunLink
from airflow_provider_agents.operators.waiting import Reviewers
from airflow_provider_agents.sandbox.checkpoints import objects
from airflow_provider_agents.subagents.definitions import CONCURRENCY
from airflow_provider_agents.subagents.external import Sleeping
from airflow_provider_agents.validation.arguments import TEAM, TREES, check_arguments

CARD_KEY = "agents_card"
"""Where the testing module puts its stand-in for Required Actions in the context."""


class AgentOperator(BaseOperator):
    """Runs a pydantic-ai agent and returns its output. docs/operator.md describes each argument."""

    template_fields: Sequence[str] = (
        "prompt",
        "llm_conn_id",
        "model_id",
        "fallback_conn_ids",
        "system_prompt",
        "usage_limits",
        "message_history",
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {"prompt": "md", "system_prompt": "md"}
    shallow_copy_attrs: Sequence[str] = (*TREES, *TEAM, "hitl_notifiers", "output_type", "_templates")
    operator_extra_links = (AgentRunLink(),)
    ui_color = "#e3d7f7"
    _journal_class: ClassVar[type[Journal]] = Journal
    _implied: ClassVar[Mapping[str, Any]] = {}
    """What the checks take as given for this class."""

    def __init__(
        self,
        *,
        prompt: Any,
        llm_conn_id: str = AgentsLLMHook.default_conn_name,
        model_id: str | None = None,
        fallback_conn_ids: Sequence[str] | None = None,
        system_prompt: str = "",
        output_type: Any = str,
        toolsets: Sequence[Any] | None = None,
        capabilities: Sequence[Any] | None = None,
        agent_params: Mapping[str, Any] | None = None,
        usage_limits: UsageLimits | Mapping[str, Any] | None = None,
        message_history: Any = None,
        serialize_output: bool = False,
        code_mode: bool = False,
        durable: bool = False,
        on_divergence: OnDivergence = "rerun",
        keep_transcript: bool = True,
        enable_hitl_review: bool = False,
        max_hitl_iterations: int = 5,
        hitl_timeout: timedelta | None = None,
        hitl_assigned_users: Sequence[Mapping[str, str]] | Mapping[str, str] | None = None,
        hitl_notifiers: Sequence[Callable[[Any], Any]] | Callable[[Any], Any] | None = None,
        subagents: Mapping[str, Any] | None = None,
        resources: Mapping[str, Any] | None = None,
        max_concurrent_subagents: int = CONCURRENCY,
        agent_resources: Mapping[str, Any] | None = None,  # How `resources` reaches a mapped task.
        **kwargs: Any,
    ) -> None:
        refuse_default_resources(kwargs)
        kwargs = with_agent_resources({"resources": resources, **kwargs})
        agent_resources = kwargs.pop("agent_resources", agent_resources)
        super().__init__(**kwargs)
        self.subagents = plain(subagents)
        self.agent_resources = plain(agent_resources)
        self.max_concurrent_subagents = max_concurrent_subagents
        self.prompt = prompt
        self.llm_conn_id = llm_conn_id
        self.model_id = model_id
        self.fallback_conn_ids = fallback_conn_ids
        self.system_prompt = system_prompt
        self.output_type = plain(output_type)
        self.toolsets = plain(toolsets)
        self.capabilities = plain(capabilities)
        self.agent_params = plain(agent_params)
        self.usage_limits = usage_limits
        self.message_history = steady("message_history", message_history)
        self.serialize_output = serialize_output
        self.code_mode = code_mode
        self.durable = durable
        self.on_divergence = on_divergence
        self.keep_transcript = keep_transcript
        self.enable_hitl_review = enable_hitl_review
        self.max_hitl_iterations = max_hitl_iterations
        self.hitl_timeout = hitl_timeout
        self.hitl_assigned_users = hitl_assigned_users
        self.hitl_notifiers = plain(hitl_notifiers)
        self._templates = {name: getattr(self, name) for name in AgentOperator.template_fields}
        self._background: Background[Done] | None = None
        self.check_arguments(self, vars(self))
        steady_defaults(self)

    @classmethod
    def partial(cls, **kwargs: Any) -> CheckedPartial:
        refuse_default_resources(kwargs)
        return CheckedPartial.of(super().partial(**with_agent_resources(kwargs)), kwargs.get("default_args"))

    @classmethod
    def check_arguments(cls, task: Any, arguments: Mapping[str, Any]) -> None:
        """Refuse what cannot work, and run `task`, which may be mapped, after the tasks that its toolsets read."""
        arguments = {n: v for n, v in arguments.items() if n in cls.agent_arguments()} | dict(cls._implied)
        try:
            nodes = check_arguments(arguments)
            cls._check_own(task, arguments)
            if not arguments.get("serialize_output"):
                outputs.allow_classes(arguments.get("output_type"))
        except AgentConfigError as error:
            raise AgentConfigError(f"Task {task.task_id!r}: {error}") from None
        if not task.upstream_task_ids or not getattr(task, "_BaseOperator__from_mapped", False):
            XComArg.apply_upstream_relationship(task, [v for node, _ in nodes for v in inputs.templates_in(node)])

    @classmethod
    def _check_own(cls, task: Any, arguments: Mapping[str, Any]) -> None:
        """For a subclass to refuse more."""

    @classmethod
    @functools.cache
    def agent_arguments(cls) -> frozenset[str]:
        ours: list[Any] = [kind for kind in cls.__mro__ if kind.__module__.startswith(f"{__package__}.")]
        return frozenset(n for kind in ours for n in inspect.signature(kind.__init__).parameters) - {"self", "kwargs"}

    def execute(self, context: Context) -> Any:
        return self._attempt(context, None, resumed=False)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        return self._attempt(context, Reply.of(event), resumed=True)

    def execute_awake(self, context: Context, event: Any = None) -> Any:
        return self._attempt(context, None, resumed=True)

    def on_kill(self) -> None:
        if self._background:
            self._background.stop()

    def _attempt(self, context: Context, reply: Reply | None, *, resumed: bool) -> Any:
        ti, report = context["ti"], Report(self.log)
        card: Card = dict(context).get(CARD_KEY) or Card(ti.id)  # type: ignore[assignment]
        background = self._background = Background()
        with threads_may_call_airflow(), self._no_retries_in_vain(), self._journal(context, report, resumed) as journal:
            pins = inputs.Pins(journal)
            job = self._job(jobs.build(self, context, pins, reply))
            try:
                done = background.run(self._run(job, journal, report, context))
            except Waiting as waiting:
                asyncio.run(pins.save())
                reviewers = Reviewers(card, _listed(self.hitl_assigned_users), _listed(self.hitl_notifiers))
                timeout = reviewers.ask(waiting, journal, report, context)
                raise TaskAwaitingInput(method_name="execute_complete", timeout=timeout) from None
            except Sleeping as sleeping:
                from airflow.providers.standard.triggers.temporal import DateTimeTrigger

                asyncio.run(pins.save())
                self.log.info("Freeing the worker until %s, while an external job runs.", sleeping.until)
                self.defer(trigger=DateTimeTrigger(moment=sleeping.until), method_name="execute_awake")
        for key, value in (("message_history", done.history), ("exports", done.exports)):
            if value and self.do_xcom_push:
                ti.xcom_push(key, value)
        self.on_success_callback = [_succeeded, *self.on_success_callback]
        return self._hand_on(serde.deserialize(done.output), context)

    def _job(self, job: Job) -> Job:
        return job

    async def _run(self, job: Job, journal: Journal, report: Report, context: Context) -> Done:
        return await runner.run(job, journal, report)

    def _hand_on(self, output: Any, context: Context) -> Any:
        return output

    def _prompt(self, context: Context) -> Any:
        return self.prompt

    def _template_of(self, name: str) -> Any:
        return self._templates[name]

    @contextmanager
    def _journal(self, context: Context, report: Report, resumed: bool) -> Iterator[Journal]:
        """Open the journal, and however the try ends, report what it says was spent."""
        ti, started = context["ti"], time.monotonic()
        attempt = Attempt(ti.try_number, ti.max_tries, self.durable, resumed)
        journal = self._journal_class(context["task_state_store"], attempt, mask)
        try:
            asyncio.run(journal.open())
            yield journal
        except (TaskAwaitingInput, TaskDeferred):
            raise
        except BaseException as error:
            journal.head.failure = report.failure(error, mask)
            raise
        finally:
            try:
                asyncio.run(journal.close())
            except JournalError as error:  # The next try reads on past the head, as it does after a kill.
                self.log.warning("%s", error)
            by_agent = journal.usage_by_agent()
            total = sum(by_agent.values(), Usage())
            report.summary(total, time.monotonic() - started)
            if self.do_xcom_push:
                ti.xcom_push("usage", {**total.as_json(), "by_agent": {k: v.as_json() for k, v in by_agent.items()}})

    @contextmanager
    def _no_retries_in_vain(self) -> Iterator[None]:
        try:
            yield
        except (AgentConfigError, UserError, RunStopped) as error:
            raise AirflowFailException(f"Task {self.task_id!r}: {error}") from error


def _succeeded(context: Context) -> None:
    """From here a clear runs the task afresh, so nothing needs its checkpoints."""
    if mark_succeeded(context["task_state_store"]):
        objects.remove(objects.task_folder(address.identity(context["ti"])))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []
