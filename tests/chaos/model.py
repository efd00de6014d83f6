"""A scripted model behind OpenAI's wire protocol. It notes each request, and is where faults from outside strike."""

import json
import os
import signal
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.chaos.faults import Board

LOG = "one\ntwo\nthree\n"


def expected(task):
    return f"counted {task}a, counted {task}b, paid {task}: {LOG}"


def _reply(agent, task, results):
    """Return text or tool calls, given the results so far. Every figure in the output comes from those."""
    if agent != "root":
        return [("count", {"label": f"{task}{agent}"})] if not results else results[0]
    children = ", ".join(json.loads(result)["result"] for result in results[1:3])
    return [
        lambda: [("run_command", {"command": "echo one >>log"})],
        lambda: [("subagent_clerk", {"input": json.dumps([task, name])}) for name in "ab"],
        lambda: [("pay", {"label": str(task)})],
        lambda: [("run_command", {"command": "echo two >>log"})],
        lambda: "A draft.",
        lambda: [("run_command", {"command": "echo three >>log; cat log"})],
        lambda: f"{children}, {results[3]}: {json.loads(results[-1])['stdout']}",
    ]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        board = Board(next(m["content"] for m in messages if m["role"] in ("system", "developer")))
        task, agent = json.loads(next(m["content"] for m in messages if m["role"] == "user"))
        turn, results = sum(m["role"] == "assistant" for m in messages), [m for m in messages if m["role"] == "tool"]
        for earlier in [f"{agent}.{n}" for n in range(turn)] + [result["tool_call_id"] for result in results]:
            board.note(task, "finished", earlier)
        if status := self._strike(board, task, step := f"{agent}.{turn}"):
            return self._send(status, {"error": {"message": "An injected fault."}})
        reply = _reply(agent, task, [result["content"] for result in results])
        reply = reply[turn]() if agent == "root" else reply
        message = {"role": "assistant", "content": reply if isinstance(reply, str) else None}
        if not isinstance(reply, str):
            message["tool_calls"] = [
                {"id": f"{step}.{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
                for n, (name, given) in enumerate(reply)
            ]
        choice = {"index": 0, "finish_reason": "stop", "message": message}
        return self._send(
            200, {"id": step, "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}
        )

    def _strike(self, board, task, step):
        refusals = self.server.refusals.setdefault((board.folder, task, step), [])
        for status in () if refusals else (429, 500):
            if board.due(task, f"model {status}"):
                refusals += [status] * 3  # One more than the SDK retries.
        if refusals:
            return refusals.pop()
        board.note(task, "began", step)
        pid = int((board.folder / f"{task} pid").read_text())
        if board.due(task, "restarted API server"):
            self.server.cluster.restart_api_server()
        if board.due(task, "killed worker"):
            self.server.cluster.kill_worker_of(pid)
        if fault := board.due(task, "model call"):
            with suppress(ProcessLookupError):
                os.kill(pid, getattr(signal, fault["signal"]))
            time.sleep(3)
        return None

    def _send(self, status, body):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "10")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.refusals, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
