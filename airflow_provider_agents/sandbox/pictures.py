"""Files that a model can look at."""

from __future__ import annotations

import struct

from pydantic_ai import BinaryContent

from airflow_provider_agents.errors import SandboxError

SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
MOST_BYTES = 3_500_000
"""Anthropic takes 5 MB of base64, and the other providers more."""
_MOST_PIXELS = 8000
"""On each side. Anthropic's limit too."""


def picture_in(data: bytes, path: str) -> BinaryContent | None:
    """Return a file as a picture, or None if it is none.

    One that a provider is sure to refuse is an error here, since a recorded step would fail every later request.
    """
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        kind, is_whole = "png", len(data) > 24 and b"IEND" in data
    elif data.startswith(b"\xff\xd8\xff"):
        kind, is_whole = "jpeg", b"\xff\xd9" in data
    elif data.startswith((b"GIF87a", b"GIF89a")):
        kind, is_whole = "gif", data.endswith(b"\0;")
    elif data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        kind, is_whole = "webp", len(data) >= int.from_bytes(data[4:8], "little") + 8
    else:
        return None
    if len(data) > MOST_BYTES:
        raise SandboxError(f"{path} is a picture of more than {MOST_BYTES} bytes. Save a smaller one, and read that.")
    if not is_whole:
        raise SandboxError(f"{path} is only the beginning of a picture. Write it again.")
    if kind == "png" and max(struct.unpack_from(">LL", data, 16)) > _MOST_PIXELS:
        raise SandboxError(f"{path} has a side of more than {_MOST_PIXELS} pixels. Save a smaller one, and read that.")
    return BinaryContent(data, media_type=f"image/{kind}")
