"""An OpenAI-compatible and Anthropic-compatible server on loopback.

It answers "hello". The model `steps-N` first calls the tool `lookup` N times, and the model `retired` is not found.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _reply(path, model, messages):
    if path.startswith("/v1/messages"):
        content, usage = [{"type": "text", "text": "hello"}], {"input_tokens": 1000, "output_tokens": 100}
        return {"id": "1", "type": "message", "role": "assistant", "model": model, "content": content, "usage": usage}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "hello"}}
    if model.startswith("steps-") and (step := len(messages) // 2) < int(model.removeprefix("steps-")):
        function = {"name": "lookup", "arguments": json.dumps({"key": step})}
        choice["message"] = {
            "role": "assistant",
            "tool_calls": [{"id": f"c{step}", "type": "function", "function": function}],
        }
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    return {"id": "1", "object": "chat.completion", "created": 1, "model": model, "choices": [choice], "usage": usage}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "headers": self.headers, "body": body})
        status = 404 if body["model"] == "retired" else 200
        data = json.dumps(
            _reply(self.path, body["model"], body["messages"]) if status == 200 else {"error": {}}
        ).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
