import random
import struct
import zlib

import pytest

from airflow_provider_agents.testing import ScriptedModel, call, run_task
from tests.support.agents import agent, sandbox
from tests.support.backends import results


def png(width, height):
    """A picture of grey noise, as the PNG specification lays it out."""

    def chunk(kind, data):
        return struct.pack(">L", len(data)) + kind + data + struct.pack(">L", zlib.crc32(kind + data))

    pixels = b"".join(b"\0" + random.Random(line).randbytes(width) for line in range(height))
    header = struct.pack(">LLBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(pixels)) + chunk(b"IEND", b"")


def read(tmp_path, name, data, **arguments):
    (tmp_path / name).write_bytes(data)
    return results(call("read_file", path=name, **arguments), inputs={name: tmp_path / name})[0]


def test_a_large_picture_is_replayed_as_it_was_though_the_file_has_changed(tmp_path, storage):
    (tmp_path / "chart.png").write_bytes(data := png(1800, 1800))
    model = ScriptedModel(call("read_file", path="chart.png"), call("run_command", command="echo >chart.png"), "done")
    toolset = sandbox(checkpoint=True, inputs={"chart.png": tmp_path / "chart.png"})
    assert run_task(agent(durable=True, toolsets=[toolset]), model, crash_at=5).tries == 2
    picture = model.requests[-1].results[0]
    assert (picture.media_type, picture.data == data, len(model.requests)) == ("image/png", True, 3)


@pytest.mark.parametrize(("name", "arguments"), [("Größe.JPG", {"offset": 900, "limit": 1}), ("plot", {})])
def test_the_content_tells_the_type_and_lines_do_not_matter(tmp_path, name, arguments):
    picture = read(tmp_path, name, data := png(3, 2), **arguments)
    assert (picture.media_type, picture.data) == ("image/png", data)


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (lambda: png(1900, 1900), "more than 3500000 bytes"),
        (lambda: png(8001, 1), "more than 8000 pixels"),
        (lambda: png(20, 20)[:100], "only the beginning"),
        (lambda: b"<svg>Not drawn yet</svg>", "<svg>Not drawn yet</svg>"),
        (lambda: b"PK\3\4\0", "not UTF-8 text"),
    ],
)
def test_what_a_provider_would_refuse_is_not_sent_as_a_picture(tmp_path, data, told):
    assert told in read(tmp_path, "chart.png", data())
