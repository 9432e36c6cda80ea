"""A Hugging Face Hub on loopback, with the requests that HfFileSystem makes to read."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/[^/]+/(.*)")


class Hub(ThreadingHTTPServer):
    """`folder` is every revision of the repository "team/model". A mirror takes no POST."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.is_mirror, self.spans, self.failures = folder, False, [], iter(())
        self.options = {"endpoint": f"http://127.0.0.1:{self.server_port}", "token": False}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        path = urlsplit(self.path).path
        repository, action, name = (_API.fullmatch(path) or _FILE.fullmatch(path)).groups("")
        there = self.server.folder / unquote(name)
        if repository != "team/model":
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif status := next(self.server.failures, None):
            self.answer(status, b"{}")
        elif action in ("", "revision"):
            self.answer(200, json.dumps({"id": repository}).encode())
        elif action == "tree" and there.is_dir():
            self.describe(there.iterdir())
        elif action == "resolve" and there.is_file():
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.server.spans.append(last + 1 - first)
            self.answer(206, there.read_bytes()[first : last + 1])
        else:
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    def do_POST(self):
        names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        if self.server.is_mirror:
            self.answer(405, b"{}")
        else:
            self.describe(path for name in names if (path := self.server.folder / name).exists())

    def describe(self, paths):
        entries = [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": str(path.relative_to(self.server.folder)),
                "size": path.stat().st_size,
                "oid": "0" * 40,
            }
            for path in paths
        ]
        self.answer(200, json.dumps(entries).encode())

    def answer(self, status, content, headers=()):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)
