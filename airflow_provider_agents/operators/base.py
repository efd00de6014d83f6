"""What every agent task does in Airflow: check its arguments, open its journal, run, and then finish or wait."""

from __future__ import annotations

import asyncio
import functools
import inspect
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, ClassVar

from airflow.sdk import BaseOperator, Context, XComArg, serde
from airflow.sdk.exceptions import TaskAwaitingInput, TaskDeferred
from pydantic_ai import Agent, UsageLimits

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.compat import parsing
from airflow_provider_agents.compat.running import (
    redact,
    set_current_context,
    threads_may_call_airflow,
)
from airflow_provider_agents.errors import AgentConfigError, JournalError, Suspend
from airflow_provider_agents.hitl.questions import Reply
from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.scope import OnDivergence
from airflow_provider_agents.moving import refuse_lacking
from airflow_provider_agents.operators import lineage
from airflow_provider_agents.operators.attempts import log_context, note_success
from airflow_provider_agents.operators.failures import fill_in_reset_command, final_failure
from airflow_provider_agents.operators.link import AgentRunLink
from airflow_provider_agents.operators.metrics import Metrics
from airflow_provider_agents.operators.rendering import templates_in
from airflow_provider_agents.operators.spec import uses_the_agents_model
from airflow_provider_agents.operators.waiting import suspend_task
from airflow_provider_agents.runtime.inputs import PinnedInputs
from airflow_provider_agents.runtime.spec import RunResult
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.runtime.thread import AgentThread
from airflow_provider_agents.subagents import own
from airflow_provider_agents.subagents.definitions import CONCURRENCY
from airflow_provider_agents.validation.arguments import TEAM, TREES


class BaseAgentOperator(BaseOperator):
    """The base of `AgentOperator` and `AgentTableOperator`. A subclass says what to check, and what to run.

    `AgentOperator` describes the arguments.
    """

    template_fields: Sequence[str] = (
        "llm_conn_id",
        "model_id",
        "fallback_conn_ids",
        "system_prompt",
        "usage_limits",
        "message_history",
    )
    shallow_copy_attrs: Sequence[str] = (
        *TREES,
        *TEAM,
        "hitl_notifiers",
        "output_type",
        "review_when",
        "deps_factory",
        "_templates",
    )
    operator_extra_links = (AgentRunLink(),)
    ui_color = "#e3d7f7"
    _journal_class: ClassVar[type[Journal]] = Journal

    def __init__(
        self,
        *,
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
        mask_secrets: bool = True,
        durable: bool = False,
        on_divergence: OnDivergence = "rerun",
        keep_transcript: bool = True,
        enable_hitl_review: bool = False,
        require_approval: bool = False,
        max_hitl_iterations: int = 5,
        hitl_timeout: timedelta | None = None,
        hitl_assigned_users: Sequence[Mapping[str, str]] | Mapping[str, str] | None = None,
        hitl_notifiers: Sequence[Callable[[Any], Any]] | Callable[[Any], Any] | None = None,
        subagents: Mapping[str, Any] | None = None,
        resources: Mapping[str, Any] | None = None,
        max_concurrent_subagents: int = CONCURRENCY,
        agent_resources: Mapping[str, Any] | None = None,
        allow_modifications: bool = False,
        review_when: Callable[[Any], Any] | None = None,
        agent: Agent[Any, Any] | None = None,
        deps_factory: Callable[[Context], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._refuse_lacking(kwargs)
        parsing.refuse_default_resources(kwargs)
        kwargs = parsing.with_agent_resources({"resources": resources, **kwargs})
        agent_resources = kwargs.pop("agent_resources", agent_resources)
        super().__init__(**kwargs)
        self.llm_conn_id = llm_conn_id
        self.model_id = model_id
        self.fallback_conn_ids = fallback_conn_ids
        self.system_prompt = system_prompt
        self.output_type = parsing.unwrap(output_type)
        self.toolsets = parsing.unwrap(toolsets)
        self.capabilities = parsing.unwrap(capabilities)
        self.agent_params = parsing.unwrap(agent_params)
        self.usage_limits = usage_limits
        self.message_history = parsing.with_stable_repr("message_history", message_history)
        self.serialize_output = serialize_output
        self.code_mode = code_mode
        self.mask_secrets = mask_secrets
        self.durable = durable
        self.on_divergence = on_divergence
        self.keep_transcript = keep_transcript
        self.require_approval = require_approval
        self.enable_hitl_review = enable_hitl_review or require_approval
        self.allow_modifications = allow_modifications
        self.review_when = parsing.unwrap(review_when)
        self.max_hitl_iterations = max_hitl_iterations
        self.hitl_timeout = hitl_timeout
        self.hitl_assigned_users = hitl_assigned_users
        self.hitl_notifiers = parsing.unwrap(hitl_notifiers)
        self.subagents = parsing.unwrap(subagents)
        self.agent_resources = parsing.unwrap(agent_resources)
        self.max_concurrent_subagents = max_concurrent_subagents
        self._templates = {name: getattr(self, name) for name in BaseAgentOperator.template_fields}
        """The templated arguments as they were written. Airflow renders the attributes in place."""
        self._thread: AgentThread[RunResult] | None = None
        self._datasets: set[tuple[str, str, str]] = set()
        self.agent = parsing.unwrap(agent)
        self.deps_factory = parsing.unwrap(deps_factory)
        self.check_arguments(self, vars(self))
        vars(self).update(_implied_by(self.agent, vars(self)))
        parsing.stabilize_default_args(self)

    @classmethod
    def partial(cls, **kwargs: Any) -> parsing.CheckedPartial:
        cls._refuse_lacking(kwargs)
        parsing.refuse_default_resources(kwargs)
        partial = super().partial(**parsing.with_agent_resources(kwargs))
        return parsing.CheckedPartial.of(partial, kwargs.get("default_args"))

    @classmethod
    def check_arguments(cls, task: Any, arguments: Mapping[str, Any]) -> None:
        """Refuse what cannot work, and run `task`, which may be mapped, after the tasks that its toolsets read."""
        ours = {name: arguments[name] for name in cls.agent_arguments() & arguments.keys()}
        if task.is_mapped:  # A decorator's arguments have met no check yet. A Dag's default_args are for any task.
            defaults = getattr(task.get_dag(), "default_args", {})
            cls._refuse_lacking(name for name in task.partial_kwargs if name not in defaults)
        try:
            nodes = cls._check(task, ours | _implied_by(ours.get("agent"), ours))
            needs_a_connection = [name for name in ("batch", "fallback_conn_ids") if ours.get(name)]
            if needs_a_connection and uses_the_agents_model(ours) and not task.is_mapped:
                raise AgentConfigError(
                    f"{needs_a_connection[0]} cannot be used with the agent's own model. Give llm_conn_id."
                )
        except AgentConfigError as error:
            raise AgentConfigError(f"Task {task.task_id!r}: {error}") from None
        if not (task.upstream_task_ids and parsing.is_unmapped_copy(task)):
            XComArg.apply_upstream_relationship(task, [value for node, _ in nodes for value in templates_in(node)])

    @classmethod
    @functools.cache
    def agent_arguments(cls) -> frozenset[str]:
        """Return the names of the arguments that are not Airflow's own."""
        ours: list[Any] = [kind for kind in cls.__mro__ if kind.__module__.startswith(f"{__package__}.")]
        names = {name for kind in ours for name in inspect.signature(kind.__init__).parameters}
        return frozenset(names - {"self", "kwargs"})

    def execute(self, context: Context) -> Any:
        return self._attempt(context, None, resumed=False)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        """Go on after a person's answer."""
        return self._attempt(context, Reply.of(event), resumed=True)

    def execute_awake(self, context: Context, event: Any = None) -> Any:
        """Go on after a deferral."""
        return self._attempt(context, None, resumed=True)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """Return what the task's data toolsets read and wrote, for Airflow's OpenLineage provider."""
        return lineage.of_datasets(self._datasets)

    def on_kill(self) -> None:
        if self._thread:
            self._thread.stop()

    @classmethod
    def _refuse_lacking(cls, given: Iterable[str]) -> None:
        """Explain the arguments that only the peer has, unless a subclass has taken up their names."""
        own = parsing.parameter_names(cls)
        refuse_lacking("An agent task", (name for name in given if name not in own), "operator")

    @classmethod
    def _check(cls, task: Any, arguments: Mapping[str, Any]) -> list[tuple[Any, str]]:
        """Raise `AgentConfigError` for what cannot work, and return the walk over the task's toolsets."""
        raise NotImplementedError

    def _prepare_run(
        self, context: Context, pinned: PinnedInputs, reply: Reply | None, journal: Any, logger: StepLogger
    ) -> Coroutine[Any, Any, RunResult]:
        """Read the task's inputs on Airflow's own thread, and return the run, not yet begun."""
        raise NotImplementedError

    def _return(self, output: Any, context: Context) -> Any:
        """Return what `execute` is to return."""
        return output

    def _attempt(self, context: Context, reply: Reply | None, *, resumed: bool) -> Any:
        logger = StepLogger(self.log, redact)
        thread = self._thread = AgentThread()
        with (
            set_current_context(context),
            threads_may_call_airflow(),
            self._open_journal(context, logger, resumed) as journal,
        ):
            pinned = PinnedInputs(journal, redact, logger)
            try:
                run = self._prepare_run(context, pinned, reply, journal, logger)
                result = thread.run(run, journal.context.blocking_calls.drain)
            except Suspend as suspend:
                asyncio.run(pinned.save_for_a_wait())
                asyncio.run(journal.prepare_to_wait())
                suspend_task(self, suspend, journal, logger, context)
        for key, value in (("message_history", result.history), ("exports", result.exports)):
            if value and self.do_xcom_push:
                context["ti"].xcom_push(key, value)
        self.on_success_callback = [
            functools.partial(note_success, journal.head.checkpointed),
            *self.on_success_callback,
        ]
        output = serde.deserialize(result.output)
        self._datasets = journal.context.datasets
        self._report(output, journal, context)
        return self._return(output, context)

    def _report(self, output: Any, journal: Any, context: Context) -> None:
        """Tell Airflow's assets, and later its lineage, what the task did."""
        lineage.annotate_outlets(self, context, journal.spent, {})

    @contextmanager
    def _open_journal(self, context: Context, logger: StepLogger, resumed: bool) -> Iterator[Journal]:
        """Open the journal, and however the try ends, report what it says was spent."""
        ti = context["ti"]
        started = time.monotonic()
        is_reviewed = self.enable_hitl_review or self.review_when is not None
        terms = {"durable": self.durable, "resumed": resumed, "reviewed": is_reviewed, "masks": self.mask_secrets}
        journal = self._journal_class(context["task_state_store"], log_context(ti, self.log, **terms))
        is_open = False
        try:
            asyncio.run(journal.open())
            is_open = True
            if journal.continues_after_clear:
                logger.warning(
                    "The task was cleared, and continues from the steps that earlier tries recorded. To run it from "
                    "the start instead, run `%s` and clear it again.",
                    TaskIdentity.of(ti).reset_command,
                )
            yield journal
        except (TaskAwaitingInput, TaskDeferred):
            raise
        except BaseException as error:
            fill_in_reset_command(error, ti)
            journal.head.failure = logger.failure(error)
            if failure := final_failure(error, ti, limit_is_spent=journal.limit_is_spent):
                raise failure from error
            raise
        finally:
            try:
                asyncio.run(journal.close())
            except JournalError as error:  # The next try reads on past the head, as it does after a kill.
                self.log.warning("%s", error)
            if is_open:  # The totals of a journal that was read in part would be too low.
                self._report_usage(ti, journal, logger, time.monotonic() - started)

    def _report_usage(self, ti: Any, journal: Journal, logger: StepLogger, seconds: float) -> None:
        by_agent = journal.usage_by_agent()
        total = sum(by_agent.values(), Usage())
        logger.summary(total, seconds)
        Metrics(ti).replayed(logger.replayed_steps)
        if self.do_xcom_push and not journal.store.is_superseded:
            shares = {agent: usage.as_json() for agent, usage in by_agent.items()}
            ti.xcom_push("usage", {**total.as_json(), "by_agent": shares})


def _implied_by(agent: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that follow from a task's own agent. Another `output_type` stays, to be refused."""
    is_unset = isinstance(agent, Agent) and arguments.get("output_type", str) is str
    implied = {"output_type": agent.output_type} if is_unset else {}
    return implied | ({"durable": True} if own.asks_for_durability(agent) else {})
