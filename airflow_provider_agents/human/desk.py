"""Where a run gets its answers: from the journal, from the reply that woke it, or by pausing."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolDenied

from airflow_provider_agents.errors import AgentConfigError, Pause
from airflow_provider_agents.human.questions import APPROVE, CHANGES, KEY, REJECT, REPLY_KEY, Answer, Question, Reply
from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.scope import Scope
from airflow_provider_agents.journal.values import digest, masked

_NAME = "the open question"


class Waiting(Pause):
    """The run cannot go on until a person answers."""

    def __init__(self, question: Question, *, new: bool) -> None:
        self.question = question
        self.new = new


@dataclass(eq=False)
class Desk:
    journal: Journal
    reply: Reply | None
    """What woke the task."""
    timeout: timedelta | None
    before_approval: Callable[[], None]
    files: Callable[[Scope, str], Awaitable[Entry | None]]
    _queue: list[tuple[str, Waiting]] = field(default_factory=list)

    async def next_question(self, gave_up: Callable[[str], bool]) -> Waiting | None:
        """Choose among the questions that the team's agents ran into. One is open at a time, until it is answered."""
        queue = [waiting for path, waiting in self._queue if not gave_up(path)]
        if not queue:
            return None
        if still_open := [waiting for waiting in queue if not waiting.new]:
            return still_open[0]
        if (asked := await _open_question(self.journal)) and self.journal.attempt.resumed:
            notice = f"Question {asked.code} changed while the task waited, so its answer was not applied."
            return Waiting(queue[0].question.model_copy(update={"notice": notice}), new=True)
        return queue[0]

    async def approve(self, scope: Scope, ctx: RunContext[Any], requests: DeferredToolRequests) -> DeferredToolResults:
        """Runs once the reply's other calls have finished, so a pause cancels none of them."""
        if requests.calls:
            raise AgentConfigError(
                f"Tool {requests.calls[0].tool_name!r} deferred its result, and nothing in the task would deliver it. "
                "Return a result, raise ApprovalRequired to ask a person, or add a HandleDeferredToolCalls capability."
            )
        self.before_approval()
        results = DeferredToolResults()
        for part in requests.approvals:
            content = {"tool": part.tool_name, "arguments": part.args_as_dict()}
            call = scope.calls.name(ctx, part.tool_call_id, part.tool_name, content["arguments"])
            if details := requests.metadata.get(part.tool_call_id):
                content["details"] = details
            _, answer = await self._answer(
                scope, "tool", call.step, scope.label(f"Approve a call of {part.tool_name}"), content
            )
            reason = f" The reason: {answer.comment}" if answer.comment else ""
            denial = ToolDenied(f"A person rejected this call, so it did not run.{reason}")
            results.approvals[part.tool_call_id] = True if answer.decision == "approve" else denial
        return results

    async def review(self, scope: Scope, output: Any, number: int, limit: int) -> str | None:
        """Return the changes that the reviewer asks for, or None once they approve."""
        subject = f"Review output {number} of at most {limit}"
        entry, answer = await self._answer(scope, "review", f"review:{number}", subject, output)
        if answer.decision == "reject":
            self.journal.stop_at(entry, f"Rejected by {answer.who}: {answer.comment or 'no reason given'}")
        if answer.decision == "changes" and number >= limit:
            self.journal.stop_at(
                entry,
                f"Changes were asked for in output {number}, and max_hitl_iterations is {limit}. "
                "Clear the task to be asked again.",
            )
        return answer.comment if answer.decision == "changes" else None

    async def _answer(
        self, scope: Scope, kind: Literal["tool", "review"], step: str, subject: str, content: Any
    ) -> tuple[Entry, Answer]:
        journal, files = self.journal, await self.files(scope, step)
        content = masked(content, journal.mask)
        code = digest(journal.head.id, scope.path, step, content, files and files.checkpoints, length=10)
        entry = scope.find(step := f"answer:{step}")
        if entry is None or entry.data["code"] != code:
            deadline = datetime.now(UTC) + self.timeout if self.timeout else None
            shown = {"subject": subject, "content": content, "files": files.data if files else ""}
            question = Question(code=code, kind=kind, deadline=deadline, max_tries=journal.attempt.max_tries, **shown)
            try:
                answer = await self._ask(question)
            except Waiting as waiting:
                self._queue.append((scope.path, waiting))
                raise
            entry = scope.entry("answer", step, f"the answer to question {code}", data=answer.model_dump(mode="json"))
            await journal.append(entry, verify=True)
            await _close(journal)
            scope.report.finished(entry, {"decision": answer.decision, "by": answer.who, "comment": answer.comment})
        else:
            scope.report.skipped(entry)
        answer = Answer.model_validate(entry.data)
        if answer.decision == "timeout":
            journal.stop_at(entry, f"No one answered question {code} within hitl_timeout. Clear the task to ask again.")
        return entry, answer

    async def _kept_reply(self) -> Reply | None:
        """Return what woke an earlier try, which died before it could record it."""
        stored = await self.journal.store.get(REPLY_KEY, "the answer")
        return Reply.load(stored) if stored else None

    async def _ask(self, question: Question) -> Answer:
        journal, asked = self.journal, await _open_question(self.journal)
        if asked is None or (asked.code, asked.max_tries) != (question.code, question.max_tries):
            raise Waiting(question, new=True)
        if (reply := self.reply or await self._kept_reply()) is None:
            raise Waiting(asked, new=False)
        facts = {"code": asked.code, "content": asked.content, "at": reply.at}
        if reply.choice is None or (asked.deadline and reply.at > asked.deadline):
            return Answer(decision="timeout", **facts)
        if objection := self._objection(asked, reply):
            raise Waiting(asked.model_copy(update={"notice": f"An answer was not applied: {objection}."}), new=False)
        changes = reply.choice == CHANGES and asked.kind == "review"
        decision: Any = "approve" if reply.choice == APPROVE else "changes" if changes else "reject"
        return Answer(decision=decision, comment=journal.mask(reply.comment), by=reply.by, **facts)

    def _objection(self, question: Question, reply: Reply) -> str:
        # Until there is a second question, an answer without a code can mean only the first.
        if (reply.code or self.journal.head.first_question) != question.code:
            had = "no code" if not reply.code else f"the code {reply.code[:12]}" if reply.code.isalnum() else "a typo"
            return f"it came with {had}, and the open question is {question.code}"
        if reply.choice not in (APPROVE, CHANGES, REJECT):
            return "it chose none of the options"
        if reply.choice == CHANGES and question.kind == "review" and not reply.comment:
            return "it asked for changes, and its comment did not say which"
        return ""


async def close_if_answered(journal: Journal) -> None:
    """Finish for a try that died once it had recorded an answer. Left open, that could be applied a second time."""
    answered = [entry.data["code"] for entry in journal.standing() if entry.kind == "answer"]
    if answered and (asked := await _open_question(journal)) and asked.code in answered:
        await _close(journal)


async def _open_question(journal: Journal) -> Question | None:
    stored = await journal.store.get(KEY, _NAME)
    return Question.load(stored) if stored else None


async def _close(journal: Journal) -> None:
    await journal.store.delete(REPLY_KEY, "the answer")
    await journal.store.delete(KEY, _NAME)
