"""A way round pydantic-ai's reading of OpenAI's batch files.

It splits them with `str.splitlines`, which also ends a line at three characters that JSON text may hold unescaped.
One such character in a prompt or a reply would make the whole batch unreadable, after it was paid for.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel

_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


@contextmanager
def whole_lines(model: Model) -> Iterator[None]:
    """Have the model's client give files with those characters as JSON's escapes."""
    while isinstance(model, WrapperModel):
        model = model.wrapped
    client = getattr(model, "client", None)
    if client is None or type(client).__module__.partition(".")[0] != "openai":
        yield
        return
    download = client.files.content

    async def content(*args: Any, **options: Any) -> Any:
        return SimpleNamespace(text=(await download(*args, **options)).text.translate(_ESCAPES))

    client.files.content = content
    try:
        yield
    finally:
        del client.files.content
