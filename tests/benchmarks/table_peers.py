"""A table's requests and time against fenic and DocETL, each with its cache on, and a new process for each run.

Ours reads and writes SQLite. The peers take and return lists.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.benchmarks.table import against, row
from tests.support.airflow import ROOT

PEERS = {"fenic": ROOT / ".venv-fenic/bin/python", "DocETL": ROOT / ".venv-docetl/bin/python"}
PYTHONS = {"ours": sys.executable, **PEERS}
TIMED = {**PYTHONS, "bare": sys.executable}
NIGHTS = {
    "Requests for 200 rows, of which 100 are distinct": [*range(100)] * 2,
    "The same rows on the next night": [*range(100)] * 2,
    "The same with ten new rows": [*range(100)] * 2 + [*range(100, 110)],
}


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


class Echo(BaseHTTPRequestHandler):
    """Answers with the name of the note in the prompt: as text, or through the tool that DocETL asks for."""

    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        body, label = json.loads(text), re.search(r"note-\d+", text)[0]
        self.server.requests.append(label)
        message = {"role": "assistant", "content": label}
        if tools := body.get("tools"):
            function = {"name": tools[0]["function"]["name"], "arguments": json.dumps({"label": label})}
            message |= {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}
        reply = {"id": "1", "object": "chat.completion", "created": 1, "model": body["model"]}
        reply["choices"] = [{"index": 0, "finish_reason": "stop", "message": message}]
        reply["usage"] = {"prompt_tokens": 50, "completion_tokens": 5, "total_tokens": 55}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


def run(server, who, folder, notes):
    """Return the requests that the server got, and the seconds that the contender took after its imports."""
    folder.mkdir(exist_ok=True)
    (tokenizers,) = ROOT.glob(".venv-docetl/lib/*/site-packages/litellm/litellm_core_utils/tokenizers")
    env = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), "http://127.0.0.1:9") | {"NO_PROXY": "127.0.0.1"}
    env |= {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1", "OPENAI_API_KEY": "not-a-real-key-0001"}
    env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "TIKTOKEN_CACHE_DIR": str(tokenizers)}
    env |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "HF_HUB_OFFLINE": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}
    env |= {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(ROOT), "PYTHON_DOTENV_DISABLED": "1"}
    rows = json.dumps([{"id": n, "body": f"This is note-{note}."} for n, note in enumerate(notes)])
    server.requests = []
    argv = [TIMED[who], "-P", ROOT / "tests/benchmarks/table_contender.py", who]
    done = subprocess.run(argv, input=rows, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert not done.returncode, done.stderr[-4000:]
    result = json.loads((folder / "result.json").read_text())
    assert result["labels"] == [[n, f"note-{note}"] for n, note in enumerate(notes)], f"{who} mislabelled a row."
    return len(server.requests), result["seconds"]


def added_row(server, who, folder):
    folder.mkdir()
    (few, short), (many, long) = (run(server, who, folder / str(count), range(count)) for count in (200, 2000))
    assert (few, many) == (200, 2000), f"{who} made {few} and {many} requests."
    return (long - short) / 1800


def measure(folder):
    with Server(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        nights = {
            name: {who: run(server, who, folder / who, notes)[0] for who in PYTHONS} for name, notes in NIGHTS.items()
        }
        rounds = [{who: added_row(server, who, folder / f"{who}{n}") for who in TIMED} for n in range(5)]
        server.shutdown()
    times = {who: statistics.median(each[who] for each in rounds) for who in TIMED}
    for peer in PEERS:
        for name, counts in nights.items():
            detail = f"{counts['ours'] / counts[peer]:.2f}x" if counts[peer] else ""
            yield row(f"{name}, against {peer}", counts["ours"], "", peer=counts[peer], detail=detail)
        detail = against(times["ours"], times[peer])
        yield row(f"Wall time for each added row, to {peer}", times["ours"] / times[peer], "x", detail=detail)
    detail = against(times["bare"], times["fenic"])
    yield row("The same for pydantic-ai's requests alone, to fenic", times["bare"] / times["fenic"], "x", detail=detail)
