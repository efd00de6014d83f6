"""What a reviewer is shown of a workspace."""

from __future__ import annotations

import difflib
import json
import stat
from contextlib import suppress

from airflow_provider_agents.sandbox.checkpoints.snapshot import Snapshot

_MOST_PATHS = 500
_MOST_FILE_BYTES = 100_000
_MOST_LINES = 2000  # difflib's time grows with the square of this.
_MOST_DIFF_CHARS = 200_000


def describe(before: Snapshot, after: Snapshot) -> str:
    """List what was added, changed and deleted, and then the differences in text files."""
    lines, diffs, room = [], [], _MOST_DIFF_CHARS
    paths = [p for p in sorted(before.files.keys() | after.files.keys()) if _facts(before, p) != _facts(after, p)]
    for path in paths[:_MOST_PATHS]:
        old, new = before.files.get(path), after.files.get(path)
        line = _line(before, after, path)
        if new and stat.S_ISLNK(new.mode):
            line += f" -> {_shown(new.content)}"
        elif (file := new or old) and stat.S_ISDIR(file.mode):
            line += "/"
        if old and new and old.mode != new.mode:
            line += f" ({stat.filemode(old.mode)} to {stat.filemode(new.mode)})"
        diff = _diff(before, after, path) if room > 0 else None
        if diff is None or len(diff) > room:
            line += f" ({new.size if new else 0} bytes, not shown)"
        elif diff:
            diffs.append(diff)
            room -= len(diff)
        lines.append(line)
    if len(paths) > _MOST_PATHS:
        lines.append(f"and {len(paths) - _MOST_PATHS} more, not shown")
    return "\n\n".join(["\n".join(lines), *diffs])


def listed(before: Snapshot, after: Snapshot, paths: list[str]) -> list[str]:
    return [_line(before, after, path) for path in sorted(paths) if _facts(before, path) != _facts(after, path)]


def _line(before: Snapshot, after: Snapshot, path: str) -> str:
    return f"{'deleted' if path not in after.files else 'changed' if path in before.files else 'added'}: {_shown(path)}"


def _facts(snapshot: Snapshot, path: str) -> tuple[int, str] | None:
    return (file.mode, file.content) if (file := snapshot.files.get(path)) else None


def _diff(before: Snapshot, after: Snapshot, path: str) -> str | None:
    old, new = _lines(before, path), _lines(after, path)
    if old is None or new is None:
        return None
    return "\n".join(difflib.unified_diff(old, new, _shown(f"a/{path}"), _shown(f"b/{path}"), lineterm=""))


def _lines(snapshot: Snapshot, path: str) -> list[str] | None:
    """Return None for what is not text, or is too long to show."""
    if (file := snapshot.files.get(path)) is None or not stat.S_ISREG(file.mode) or not file.size:
        return []
    if file.size <= _MOST_FILE_BYTES and b"\0" not in (data := b"".join(snapshot.read(path))):
        with suppress(UnicodeDecodeError):
            lines = data.decode().removesuffix("\n").split("\n")
            return lines if len(lines) <= _MOST_LINES else None
    return None


def _shown(path: str) -> str:
    return path if path.isprintable() else json.dumps(path)
