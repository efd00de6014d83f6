"""The journal of a Python task whose agents have `AirflowDurability`, and each run's part of it.

A run's scope is named by what the run was given, since its turn could differ among runs at the same time.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, cast

from airflow.sdk import Context, get_current_context
from pydantic_ai import RunContext
from pydantic_ai.durable_exec import replay_scope

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.compat.running import redact, threads_may_call_airflow
from airflow_provider_agents.errors import AgentConfigError, JournalError, RunStopped
from airflow_provider_agents.journal import recovery
from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.log import LogContext
from airflow_provider_agents.journal.scope import Scope
from airflow_provider_agents.operators import caught_errors
from airflow_provider_agents.operators.attempts import log_context, note_success
from airflow_provider_agents.operators.failures import final_failure
from airflow_provider_agents.operators.run_identity import given_to, hash_of_deps
from airflow_provider_agents.runtime.runner import DEPS_CHANGED, AgentRunner, task_services
from airflow_provider_agents.runtime.spec import RunSpec
from airflow_provider_agents.runtime.state import RunState
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.sandbox.checkpoints import chain
from airflow_provider_agents.sandbox.registry import SandboxRegistry
from airflow_provider_agents.sandbox.toolset import config_of, declare
from airflow_provider_agents.subagents import own
from airflow_provider_agents.subagents.plan_schema import Definition
from airflow_provider_agents.validation import rules
from airflow_provider_agents.validation.walk import walk
from airflow_provider_agents.values.data import digest

_CONTEXT_KEY = "agents_python_task"
_creation = threading.Lock()


_STANDS = (
    "A run of %s fails as it did in an earlier try, since the task went on from that error and called tools. If its "
    "runs do not depend on each other, write AirflowDurability(retry_caught_errors=True)."
)
_ANOTHER_RUN = (
    "A new run begins, though an earlier try has a run of this agent that was not replayed. If they are meant to be "
    "the same, its prompt, history, deps, model or toolsets differ, and its work is done again."
)
_IN_ANOTHER_ORDER = "runs with one prompt are known by their order. Keep that, or give each its own prompt or deps"


@dataclass
class Beginning:
    """What is known of a run only before pydantic-ai hands it to a task of its own."""

    toolsets: str = ""
    caller: asyncio.Task[Any] | None = None
    handles: BaseException | None = None


@dataclass
class _Failure:
    error: Exception
    facts: dict[str, Any]
    caller: asyncio.Task[Any] | None
    was_alone: bool

    def was_seen_by(self, later: Beginning) -> bool:
        """A pool goes on to its next run after an error that no code has seen."""
        return self.was_alone or later.handles is self.error or (later.caller is self.caller is not None)


class _SharedJournal(Journal):
    """Its entries are numbered, stored and billed in one order, whichever threads they come from."""

    def __init__(self, state: Any, context: LogContext) -> None:
        super().__init__(state, context)
        self._writing = threading.Lock()

    async def _write(self, entry: Entry, verify: bool) -> None:
        async with _holding(self._writing):
            await super()._write(entry, verify)


@asynccontextmanager
async def _holding(lock: threading.Lock) -> AsyncIterator[None]:
    """A lock for coroutines of any loop."""
    while not lock.acquire(blocking=False):  # noqa: ASYNC110
        await asyncio.sleep(0.002)
    try:
        yield
    finally:
        lock.release()


class PythonTask:
    """One process of such a task. Its agents may run one after another, in one event loop, or on several threads.

    Nothing says when the task's code has ended, so the journal is put in order whenever no run is under way.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._ti: Any = context["ti"]
        self._logger = StepLogger(logging.getLogger("airflow.task"), redact)
        terms = log_context(self._ti, self._logger.log, durable=True)
        self._journal = _SharedJournal(context["task_state_store"], terms)
        self._registry = SandboxRegistry(self._journal.store, self._logger)
        self._turn = threading.Lock()
        self._is_open = False
        self._running = 0
        self._begun = 0
        self._taken: set[str] = set()
        """The paths of the runs that are under way or have finished. A failed run's is free for the same run again."""
        self._failures: dict[str, _Failure] = {}
        self._deps: dict[int, tuple[Any, str, str]] = {}
        """By their id: some deps, their hash as a run left them, and their hash before any run."""
        self._warned: set[str] = set()
        self.beginnings: dict[str | None, Beginning] = {}
        """By the run's id."""

    @classmethod
    def current(cls) -> PythonTask:
        context = get_current_context()
        with _creation:
            if _CONTEXT_KEY not in context:
                cast("dict[str, Any]", context)[_CONTEXT_KEY] = cls(context)
        return cast("PythonTask", dict(context)[_CONTEXT_KEY])

    @asynccontextmanager
    async def recording(self, ctx: RunContext[Any], *, retry_caught_errors: bool) -> AsyncIterator[None]:
        """Give a run its scope."""
        beginning = self.beginnings.pop(ctx.run_id, Beginning())
        name = ((ctx.agent and ctx.agent.name) or "agent").replace("/", "-")
        deps, before = self._declared_hash(ctx.deps), hash_of_deps(ctx.deps)
        poke = dict(self._context).get("task_reschedule_count")
        with _creation:
            stem = f"/run:{digest(name, given_to(ctx, deps, beginning.toolsets), poke)}:"
            path = next(it for n in itertools.count(1) if (it := f"{stem}{n}") not in self._taken)
            self._taken.add(path)
            failed = self._failures.pop(path).facts["times"] if path in self._failures else 0
            caught = {at: it.facts for at, it in self._failures.items() if it.was_seen_by(beginning)}
            self._begun += 1
            alone_as = None if self._running else self._begun
        with threads_may_call_airflow(), self.final_errors():
            try:
                async with self._journal_in_use():
                    if not retry_caught_errors and (earlier := caught_errors.standing(self._journal, path, failed)):
                        self._logger.warning(_STANDS, name)
                        raise earlier
                    async with self._run(ctx, name, path, caught):
                        yield
            except Exception as error:
                facts = caught_errors.described(error, self._journal.mask, times=failed + 1)
                with _creation:
                    self._taken.remove(path)
                    self._failures[path] = _Failure(error, facts, beginning.caller, was_alone=alone_as == self._begun)
                raise
            finally:
                self._deps[id(ctx.deps)] = ctx.deps, (after := hash_of_deps(ctx.deps)), deps
                if after != before:
                    self._warn_once(DEPS_CHANGED)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._logger.warning(message)

    @contextmanager
    def final_errors(self) -> Iterator[None]:
        """Make a refusal fail the task without retries."""
        try:
            yield
        except (AgentConfigError, RunStopped) as error:
            raise final_failure(error, self._ti, limit_is_spent=False) or error from error

    def _declared_hash(self, deps: Any) -> str:
        """What tools did to their deps is left out, since a replayed call does not do it again."""
        _, as_left, declared = self._deps.get(id(deps), (None, None, ""))
        return declared if (now := hash_of_deps(deps)) == as_left else now

    def _check_against_earlier_tries(self, scope: Scope) -> None:
        """Runs that differ in nothing but their instructions are known by their order, so none may have changed."""
        if not self._journal.inherited:
            return
        firsts = {it.scope: it for it in self._journal.active() if it.step == "model:1" and it.agent == scope.agent}
        stem = scope.path.rpartition(":")[0]
        if len({digest(it.fingerprint) for path, it in firsts.items() if path.rpartition(":")[0] == stem}) > 1:
            scope.on_divergence, scope.why_no_rerun = "fail", _IN_ANOTHER_ORDER
        if scope.path not in firsts and firsts.keys() - self._taken - self._failures.keys():
            self._warn_once(_ANOTHER_RUN)

    @asynccontextmanager
    async def _run(self, ctx: RunContext[Any], name: str, path: str, caught: dict[str, Any]) -> AsyncIterator[None]:
        journal, spec = self._journal, self._spec(ctx)
        nodes = walk(spec.live)
        if refusal := rules.refusal([rules.DURABILITY], rules.process_bound(nodes)):
            raise refusal
        with task_services(spec, journal, self._logger) as services:
            runner = AgentRunner(spec, journal, self._logger, replace(services, registry=self._registry), path)
            scope, sandboxes = runner.scope, runner.sandboxes
            scope.agent = name
            self._check_against_earlier_tries(scope)
            await caught_errors.record(scope, caught)
            runner.guard.flags, runner.guard.process_bound = [rules.DURABILITY], [rules.PYTHON_TASK]
            sandboxes.other_run_id = ctx.run_id
            state = RunState(runner.root, runner.guard, sandboxes, runner.approvals)
            async with sandboxes:
                for toolset, place in services.sandbox_toolsets:
                    declare(toolset, f"{place} in {path}", sandboxes)
                try:
                    with state.as_current(), replay_scope():
                        yield
                except Exception as error:
                    with suppress(AgentConfigError, JournalError, RunStopped):  # The run's own error says so.
                        journal.raise_fault()
                        await recovery.record_failure(scope, error)
                    raise
                journal.raise_fault()
                if any(config_of(it).exports for it, _ in services.sandbox_toolsets) and not scope.find("exported"):
                    await journal.append(scope.entry("operation", "exported", "", data=await sandboxes.export()))

    def _spec(self, ctx: RunContext[Any]) -> RunSpec:
        """Only what the journal's terms and the guard need, since the agent is run by the task's own code."""
        nothing: Any = dict.fromkeys(("limits", "history", "answer_within", "reply", "output_type", "encode"))
        return RunSpec(
            identity=TaskIdentity.of(self._ti),
            live=own.live_objects(ctx.agent, ""),
            plan=Definition(),
            models={},
            system_prompt="",
            capabilities=(),
            instrumentation=(),
            agent_params={},
            on_divergence="rerun",
            keep_transcript=True,
            review_rounds=0,
            **nothing,
        )

    @asynccontextmanager
    async def _journal_in_use(self) -> AsyncIterator[None]:
        async with _holding(self._turn):
            if not self._running:
                await self._begin()
            self._running += 1
        try:
            yield
        except Exception as error:
            self._journal.head.failure = self._logger.failure(error)
            raise
        finally:
            async with _holding(self._turn):
                self._running -= 1
                if not self._running:
                    with suppress(JournalError):  # The next try reads on past the head, as it does after a kill.
                        await self._journal.rest()

    async def _begin(self) -> None:
        journal = self._journal
        task: Any = self._context["task"]
        if self._is_open:
            await journal.go_on()
            return
        await journal.open()
        await self._registry.destroy_orphans([])
        await chain.repair(journal)
        self._is_open = True
        task.on_success_callback = [self._succeeded, *task.on_success_callback]

    def _succeeded(self, context: Context) -> None:
        note_success(self._journal.head.checkpointed, context)
