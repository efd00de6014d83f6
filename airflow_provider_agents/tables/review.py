"""A person's review of a table's doubtful rows, many in one question."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from airflow_provider_agents.errors import InputError
from airflow_provider_agents.hitl.coordinator import HITLCoordinator
from airflow_provider_agents.hitl.edits import CHANGED_BY_VALIDATION, InvalidAnswer, OutputEditor
from airflow_provider_agents.hitl.questions import Answer, Question, Reply
from airflow_provider_agents.hitl.review import edited_output
from airflow_provider_agents.journal.scope import Scope
from airflow_provider_agents.migrations.reuse_1 import OldResults
from airflow_provider_agents.runtime.spec import RunSpec
from airflow_provider_agents.storage.cache import CacheFolder
from airflow_provider_agents.tables.checks.labels import LabelLog
from airflow_provider_agents.tables.decisions import DECIDED, Decision, decision_key
from airflow_provider_agents.tables.held import HeldRows
from airflow_provider_agents.tables.outcome import Draft, Outcome, State
from airflow_provider_agents.tables.review_reply import checked_changes
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.values import exact
from airflow_provider_agents.values.data import digest
from airflow_provider_agents.values.output_types import classes_in, returned_type
from airflow_provider_agents.values.shown import as_json, restore_output
from airflow_provider_agents.values.typed import is_as_typed

_STEP = "rows:"
_HAS_REJECTIONS = "has-rejections"
"""A key among the kept decisions."""
_OVERRULED = "overruled-"
"""Before a prompt's hash, another. A cascade infers nothing for such a row."""


class RowReview:
    """Which outputs wait for a person, and what their decisions make of them.

    A draft is known by its row's recorded replies, or with `reuse` by its prompt and answer, so that equal rows share
    one decision. If validation changes an edit or the table refuses it, the draft is asked about again, under an id
    that follows from the last.

    :param asked: The question that is open.
    :param kept: With `reuse`, the decisions of all runs.
    """

    def __init__(
        self,
        hitl: HITLCoordinator,
        scope: Scope,
        spec: RunSpec,
        held: HeldRows,
        asked: Question | None,
        kept: CacheFolder | None,
        labels: LabelLog,
    ) -> None:
        self.held = held
        self.labels = labels
        self.old_results: OldResults | None = None
        self._hitl = hitl
        self._scope = scope
        self._spec = spec
        self._kept = kept
        self._open = {row["id"]: row for row in asked.content} if asked and asked.kind == "rows" else {}
        self._decided: dict[str, tuple[dict[str, Any], Answer]] = {}
        self._ids: dict[str, str] = {}
        """By its decision's key, the id of a draft that was asked about before the task had `reuse`."""
        for kind in classes_in(spec.output_type, nested=True):
            exact.declare(kind)
        for entry in scope.own_steps():
            if entry.step.startswith(f"answer:{_STEP}") and entry.data["decision"] != "timeout":
                self._note(Answer.model_validate(entry.data))

    @property
    def may_reject(self) -> bool:
        """Whether a row may end with a person's rejection for its error."""
        return bool(self._spec.review_when or (self._kept and _HAS_REJECTIONS in self._kept))

    def settle(self, outcome: Outcome) -> Outcome:
        """Apply what people have decided about a new output, or hold it if they are to see it."""
        if outcome.replies and (self._may_ask(outcome.row) or self._kept or self._decided):
            try:
                content = as_json(outcome.value) if self._kept else None
                self._settle(outcome)
                self._note_kept_decision(outcome, content)
                outcome.is_edited = bool(outcome.draft and outcome.draft.is_edited)
            except Exception as error:
                outcome.raised = error
        return outcome

    def would_hold(self, output: Any) -> bool:
        """Whether an output, as JSON data, is one that a person is to see."""
        with suppress(Exception):  # It will be raised for the model's own answer, as that row's error.
            return bool(self._spec.review_when and self._spec.review_when(self._value(None, output)))
        return True

    def was_overruled(self, row: Row) -> bool:
        """Whether a person has edited or rejected an answer to this row's prompt, in any run."""
        return bool(self._kept and _OVERRULED + row.prompt_hash in self._kept)

    def hold_again(self, outcome: Outcome, refusal: str) -> bool:
        """Hold an edit that the table refused, and return whether it is one."""
        if not (outcome.draft and outcome.draft.is_edited and self._may_ask(outcome.row)):
            return False
        self._hold(outcome, outcome.draft, self._scope.journal.mask(f"The table refused this edit: {refusal}"))
        return True

    async def ask(self, title: str = "Review") -> Iterator[Outcome]:
        """Return the rows of the next question once it has its answer, and until then raise `Suspend`."""
        asked = await self._hitl.mailbox.question()
        ids = await self.held.next_ids()
        if asked and asked.kind == "rows" and any(row["id"] in self.held for row in asked.content):
            rows = asked.content
        else:
            rows = list(map(self._shown, ids))
        here = [row["id"] for row in rows if row["id"] in self.held]
        covered = sum(row.get("covers", 1) for row in rows)
        subject = f"{title} {len(rows)} row{'s' * (len(rows) != 1)}"
        subject += f", which stand{'s' * (len(rows) == 1)} for {covered}" if covered > len(rows) else ""
        subject += f", of {len(self.held)} that wait" if len(self.held) > len(rows) else ""
        is_a_check = any(self.held.first(draft_id)[0].row.needs_review for draft_id in here)
        self._hitl.allows_edits = self._spec.allows_edits or is_a_check
        form = {"schema": self._editor(here[0], None).schema()} if self._hitl.allows_edits else None
        step = _STEP + digest([row["id"] for row in rows])
        self._note(await self._hitl.ask(self._scope, "rows", step, subject, rows, form=form, check=self._check))
        return (self._release(outcome) for group in list(map(self.held.pop, here)) for outcome in group)

    def _note_kept_decision(self, outcome: Outcome, content: Any) -> None:
        draft = outcome.draft
        if draft and outcome.state is State.ANSWERED and not outcome.row.is_kept:
            outcome.kept_decision = {"content": content, "edited": draft.shown if draft.is_edited else None}

    def _may_ask(self, row: Row) -> bool:
        return bool(self._spec.review_when or row.needs_review)

    def _note(self, answer: Answer) -> None:
        self._decided |= {row["id"]: (row, answer) for row in answer.content}

    def _settle(self, outcome: Outcome) -> None:
        draft = self._draft(outcome)
        kept = self._kept_decision(outcome, draft)
        shown, _ = self._decided.get(draft.id, (self._open.get(draft.id), None))
        may_ask, misfit = self._may_ask(outcome.row), None
        if kept and kept.kind == "edit" and (shown is None or shown["output"] == kept.shown):
            misfit = self._edit_as_kept(outcome, draft, kept)
        if shown:
            self._decide(outcome, draft)
        elif misfit and may_ask:
            self._hold(outcome, draft, misfit)
        elif misfit:
            outcome.requests = []  # A new answer would end the decision unseen.
            raise InputError(f"{misfit} Change the type back, or set review_when to have it decided again.")
        elif draft.is_edited:
            outcome.draft, outcome.row.is_kept, outcome.reviewer = draft, False, kept.by if kept else None
        elif kept and kept.kind == "rejection" and not may_ask:
            outcome.state, outcome.error, outcome.reviewer = State.REJECTED, kept.output, kept.by
            outcome.requests = []  # It has been asked for anew once, and is not bought each night.
        elif kept and kept.kind == "rejection":
            self._hold(outcome, draft, f"The model has given this answer before. {kept.output}")
        elif kept and as_json(restore_output(outcome.value, kept.shown)) == kept.shown:
            outcome.output, outcome.draft, outcome.row.is_kept = kept.output, draft, False
            outcome.reviewer = kept.by
        elif outcome.row.needs_review or (self._spec.review_when and self._spec.review_when(outcome.value)):
            self._hold(outcome, draft)

    def _edit_as_kept(self, outcome: Outcome, draft: Draft, kept: Decision) -> str | None:
        """Make an earlier run's edit of today's output. Return why, if that no longer gives what was approved."""
        value, edits = outcome.value, kept.edits
        if not edits:  # Of one that an earlier format kept, only the result is known.
            if _fields(as_json(value)) == _fields(kept.shown):
                outcome.value, outcome.output = self._value(kept.exact, kept.output), kept.output
                draft.shown, draft.is_edited = kept.shown, True
                return None
            today, then = as_json(value), kept.shown
            edits = [{name: then[name] for name in _fields(today) & _fields(then) if today[name] != then[name]}]
        misfit = (
            f"A person's edit from an earlier run, {json.dumps(edits[-1], ensure_ascii=False):.300}, no longer fits"
        )
        try:
            for edit in edits:
                value = OutputEditor(self._spec.output_type, value).apply(edit)
        except InvalidAnswer as error:
            return f"{misfit}: {error}."
        shown = as_json(value := restore_output(value, kept.shown))
        typed = {name for edit in edits for name in _fields(edit)} & _fields(shown) & _fields(kept.shown)
        if not (all(shown[name] == kept.shown[name] for name in typed) if typed else shown == kept.shown):
            return f"{misfit}: validation now makes something else of it."
        self._change(outcome, draft, value)
        draft.is_edited, draft.edits = True, list(edits)
        return None

    def _draft(self, outcome: Outcome) -> Draft:
        row, replies = outcome.row, outcome.replies
        key = None if self._kept is None else decision_key(row.prompt_hash, *replies if row.parts else replies[-1:])
        own_id = digest(row.path, [reply.index for reply in replies])
        if key and (own_id in self._decided or own_id in self._open):
            self._ids[key] = own_id
        prompt = f"(The first of {len(row.parts)} parts.)\n" * bool(row.parts) + replies[0].shown.get("Prompt", "")
        return Draft(self._ids.get(key, key) if key else own_id, key, prompt)

    def _kept_decision(self, outcome: Outcome, draft: Draft) -> Decision | None:
        if self._kept is None or draft.decision_key is None:
            return None
        passed = self.old_results and self.old_results.take_decision(outcome.row.prompt_hash, self._kept)
        if passed and draft.decision_key not in self._kept:
            self._keep(outcome, draft, "edit", *passed)
        data = self._kept.get(draft.decision_key)
        return Decision(**data) if data else None

    def _release(self, outcome: Outcome) -> Outcome:
        assert outcome.draft
        outcome.value = self._value(outcome.draft.exact, outcome.output)
        self._decide(outcome, outcome.draft)
        return outcome

    def _decide(self, outcome: Outcome, draft: Draft) -> None:
        self._apply_answers(outcome, draft)
        outcome.is_edited = draft.is_edited
        if outcome.state is not State.HELD and outcome.row.is_kept:
            self.labels.note(outcome)

    def _apply_answers(self, outcome: Outcome, draft: Draft) -> None:
        outcome.draft = draft
        label = self._scope.journal.mask(outcome.row.label)
        note = None
        was_told = False
        while draft.id in self._decided:
            shown, answer = self._decided[draft.id]
            outcome.reviewer = answer.who
            was_told |= "refusal" in shown
            changes = answer.edited or {}
            outcome.row.is_kept = shown["row"] == label  # A recording asks each row's own question.
            if answer.decision == "reject" or shown["row"] in changes.get("rejected", ()):
                reason = changes.get("reasons", {}).get(shown["row"]) or answer.comment or "no reason given"
                outcome.state, outcome.error = State.REJECTED, f"Rejected by {answer.who}: {reason}"
                self._keep(outcome, draft, "rejection", None, outcome.error)
                return
            note = None
            if draft.shown is None or draft.shown != shown["output"]:
                self._change(outcome, draft, restore_output(outcome.value, shown["output"]))
                note = None if draft.shown == shown["output"] else "The output has changed since it was approved."
            if edit := changes.get("edits", {}).get(shown["row"]):
                editor = OutputEditor(self._spec.output_type, outcome.value)
                self._change(outcome, draft, edited_output(editor, edit["edit"], edit["output"]))
                draft.is_edited, draft.edits = True, [*draft.edits, edit["edit"]]
                is_seen = is_as_typed(outcome.value, edit["edit"], shown["output"])
                note = None if is_seen else f"{CHANGED_BY_VALIDATION.capitalize()}."
            draft.id = digest(draft.id, "again")
        if note or draft.id in self._open:
            self._hold(outcome, draft, note or self._open[draft.id].get("refusal"))
        elif draft.is_edited:
            self._keep(outcome, draft, "edit", outcome.value, outcome.output)
        else:  # Another shard or run may have asked about the same answer, and had it edited or rejected.
            self._keep(
                outcome,
                draft,
                "approval",
                outcome.value,
                outcome.output,
                at=None if was_told else _before_any_other(),
            )

    def _change(self, outcome: Outcome, draft: Draft, value: Any) -> None:
        outcome.value, outcome.output, draft.shown = value, self._spec.encode(value), as_json(value)

    def _hold(self, outcome: Outcome, draft: Draft, note: str | None = None) -> None:
        if draft.id in self._open:
            self._change(outcome, draft, restore_output(outcome.value, self._open[draft.id]["output"]))
        draft.shown, draft.exact, draft.note = as_json(outcome.value), _exact_form(outcome.value), note
        outcome.state, outcome.draft = State.HELD, draft
        self.held.add(outcome)

    def _keep(
        self, outcome: Outcome, draft: Draft, kind: Any, value: Any, output: Any, *, at: float | None = None
    ) -> None:
        row = outcome.row
        if self._kept is not None and draft.decision_key:
            forms = {"output": output, "shown": as_json(value), "exact": _exact_form(value), "edits": draft.edits}
            if self._kept.get(draft.decision_key) != (
                decision := Decision(kind=kind, by=outcome.reviewer, **forms).model_dump()
            ):
                self._kept.put(draft.decision_key, decision, at)
            if DECIDED + row.prompt_hash not in self._kept:
                self._kept.put(DECIDED + row.prompt_hash, True)
            if kind != "approval" and not self.was_overruled(row):
                self._kept.put(_OVERRULED + row.prompt_hash, True)
            if kind == "rejection" and _HAS_REJECTIONS not in self._kept:
                self._kept.put(_HAS_REJECTIONS, True)

    def _value(self, exact_form: str | None, output: Any) -> Any:
        """Return a stored output as an object, or at worst as its data."""
        with suppress(Exception):
            return exact.loads(exact_form or "")
        with suppress(Exception):
            return TypeAdapter(returned_type(self._spec.output_type)).validate_json(json.dumps(output), by_name=True)
        return output

    def _shown(self, draft_id: str) -> dict[str, Any]:
        outcome, count = self.held.first(draft_id)
        assert outcome.draft
        label = self._scope.journal.mask(outcome.row.label)
        shown = {"id": draft_id, "row": label, "prompt": outcome.draft.prompt, "output": outcome.draft.shown}
        shown |= {"covers": count} if count > 1 else {}
        return shown | ({"refusal": outcome.draft.note} if outcome.draft.note else {})

    def _editor(self, draft_id: str, seen: Any) -> OutputEditor:
        outcome, _ = self.held.first(draft_id)
        assert outcome.draft
        value = self._value(outcome.draft.exact, outcome.output)
        return OutputEditor(self._spec.output_type, restore_output(value, seen))

    def _check(self, reply: Reply, rows: list[dict[str, Any]]) -> dict[str, Any] | None:
        def editor_of(row: dict[str, Any]) -> OutputEditor | None:
            return self._editor(row["id"], row["output"]) if row["id"] in self.held else None

        return checked_changes(reply, rows, editor_of, self._scope.journal.mask)


def _before_any_other() -> float:
    """Return a time for a decision that replaces only earlier ones of its own kind."""
    return time.time() / 1000


def _fields(data: Any) -> set[str]:
    return set(data) if isinstance(data, dict) else set()


def _exact_form(value: Any) -> str | None:
    with suppress(TypeError):
        return exact.dumps(value)
    return None
