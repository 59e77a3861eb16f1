"""As much of the Hugging Face hub as its client needs for a download, on loopback."""

import hashlib
import json
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "owner/model"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.token = None  # set it to gate the files
        self.heeds_ranges = True
        self.requests = 0
        self.gets = []  # each file's name, and how many of its bytes were sent

    def publish(self, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        revision = f"{len(self.revisions):040x}"
        self.revisions[revision] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in files}

    def sent(self, suffix):
        return sum(count for name, count in self.gets if name.endswith(suffix))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if path == f"/api/models/{REPOSITORY}":
            self._json({"id": REPOSITORY, "sha": max(hub.revisions)})
        elif tree := re.fullmatch(rf"/api/models/{REPOSITORY}/tree/(\w+)", path):
            files = hub.revisions[tree[1]].items()
            self._json([{"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in files])
        elif not (file := re.fullmatch(rf"/{REPOSITORY}/resolve/(\w+)/(.+)", path)):
            self._start(404, 0, {"X-Error-Code": "RepoNotFound"})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._start(401, 0, {"X-Error-Code": "GatedRepo"})
        else:
            self._file(*file.groups())

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass

    def _file(self, revision, name):
        data, status = self.server.revisions[revision][name], 200
        headers = {"X-Repo-Commit": revision, "ETag": hashlib.sha1(data).hexdigest()}
        if self.headers["Range"] and self.server.heeds_ranges:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            data, status = data[first : last + 1], 206
        self._start(status, len(data), headers)
        if self.command == "GET":
            self.server.gets.append(record := [name, 0])
            with suppress(ConnectionError):
                for start in range(0, len(data), 1 << 16):
                    record[1] += len(piece := data[start : start + (1 << 16)])
                    self.wfile.write(piece)

    def _json(self, value):
        body = json.dumps(value).encode()
        self._start(200, len(body), {})
        self.wfile.write(body)

    def _start(self, status, length, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()
