import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class MockServer(ThreadingHTTPServer):
    """An OpenAI-compatible server on loopback. `answer` gives a status, a content type and text."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = ["mock"]
        self.requests = []
        self.keys = []
        self.answer = lambda body: self.stream(self.events())

    @staticmethod
    def events(pieces=("one", " two three four", " five six seven"), tokens=7):
        deltas = [{"role": "assistant", "content": ""}, *({"content": p} for p in pieces)]
        return [
            *({"choices": [{"delta": delta}], "usage": None} for delta in deltas),
            {"choices": [{"delta": {}, "finish_reason": "stop"}]},
            {"choices": [], "usage": {"completion_tokens": tokens}},
        ]

    @staticmethod
    def stream(events, ending="data: [DONE]\r\n\r\n"):
        lines = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)
        return 200, "text/event-stream", f": keep-alive\r\n\r\n{lines}{ending}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        cards = [{"id": name} for name in self.server.models]
        self.reply(200, "application/json", json.dumps({"data": cards}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path})
        self.reply(*self.server.answer(body))

    def reply(self, status, content_type, text):
        self.server.keys.append(self.headers["Authorization"])
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def prompts_file(tmp_path):
    path = tmp_path / "mine.jsonl"
    texts = [f"the rider {n} and the herd follows the rider" for n in range(20)]
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    return path
