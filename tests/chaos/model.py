"""The model's servers: a script behind OpenAI's wire protocol, and the batch APIs. Each counts what it is paid for.

A task also calls here for a fault that it cannot bring on itself.
"""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.chaos import work
from tests.chaos.faults import Board
from tests.support import batch_api

_BATCH_PHASES = {"before": "batch sent", "after": "batch made", "poll": "batch poll"}


def step_name(prompt, step):
    return f"{prompt[:20]}{prompt[20:][-3:]}: {step}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if len(sent := self.rfile.read(size := int(self.headers["Content-Length"]))) < size:
            return None  # The task was killed as it asked.
        body = json.loads(sent)
        if self.path == "/strike":
            self.server.cluster.strike(Board(body["board"]), body["victim"], body["action"], body["pid"])
            return self._send(200, {})
        if self.path == "/responses":  # What a batch would answer, for the plain run.
            return self._send(200, batch_api.reply("openai", body))
        return self._send(*self._chat(body["messages"]))

    def _chat(self, messages):
        name, _, victim = next(m["content"] for m in messages if m["role"] in ("system", "developer")).partition(" ")
        board, prompt = Board(name), next(m["content"] for m in messages if m["role"] == "user")
        turn = sum(m["role"] == "assistant" for m in messages)
        results = [m for m in messages if m["role"] == "tool"]
        for earlier in [*range(turn), *(result["tool_call_id"] for result in results)]:
            board.note(victim, "finished", step_name(prompt, earlier))
        if status := self._strike(board, victim, step := step_name(prompt, turn)):
            return status, {"error": {"message": "An injected fault."}}
        reply = work.reply(prompt, turn, [result["content"] for result in results])
        message = {"role": "assistant", "content": reply if isinstance(reply, str) else None}
        if not isinstance(reply, str):
            message["tool_calls"] = [
                {"id": f"{turn}.{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
                for n, (name, given) in enumerate(reply)
            ]
        choice = {"index": 0, "finish_reason": "stop", "message": message}
        return 200, {"id": step, "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}

    def _strike(self, board, victim, step):
        refusals = self.server.refusals.setdefault((board.name, victim, step), [])
        action = None if refusals else board.due(victim, "model call")
        if action in ("429", "500"):
            refusals += [int(action)] * 3  # One more than the SDK retries.
        if refusals:
            return refusals.pop()
        board.note(victim, "bought", step)
        if action:
            self.server.cluster.strike(board, victim, action, board.pid(victim))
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
def serving(cluster):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.cluster, server.refusals, server.url = cluster, {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def serving_batches(cluster, board, victim):
    def on(moment):
        action = moment in _BATCH_PHASES and board.due(victim, _BATCH_PHASES[moment])
        if action == "lost reply":
            raise ConnectionAbortedError  # The server hangs up.
        if action == "500":
            return 500
        if action:
            cluster.strike(board, victim, action, board.pid(victim))
        return None

    with batch_api.serving() as server:
        server.on, server.handle_error = on, lambda *_: None
        yield server
