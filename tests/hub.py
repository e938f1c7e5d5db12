"""A Hub on loopback that serves one folder under any name, and fails where it is told to."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

COMMIT = "c" * 40
EVERY_FILE = "*"


class Hub(ThreadingHTTPServer):
    """`faults` maps a file to a status, or to "drop" (no answer), "stall", "cut" (half a body) or "lost" (GET: 404)."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.faults, self.requests = {}, []
        self.is_mirror = False  # if so, a 404 has none of the Hub's own headers
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def stop(self):
        """From here on, connections are refused."""
        self.stopped.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if "/resolve/" in path:
            self._file(path.split("/resolve/")[1].partition("/")[2])
        elif "/tree/" in path:
            files = self.server.folder.iterdir()
            listing = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": _etag(f)} for f in files]
            self._answer(200, {}, json.dumps(listing).encode())
        else:
            siblings = [{"rfilename": file.name} for file in self.server.folder.iterdir()]
            self._answer(200, {}, json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode())

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _file(self, name):
        hub, path = self.server, self.server.folder / name
        hub.requests.append(name)
        fault = hub.faults.get(name, hub.faults.get(EVERY_FILE))
        if fault == "stall":
            hub.stopped.wait()
        elif isinstance(fault, int):
            self._answer(fault, {})
        elif fault == "drop":
            pass
        elif not path.exists() or (fault == "lost" and self.command == "GET"):
            self._answer(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            self._answer(200, {"X-Repo-Commit": COMMIT, "ETag": _etag(path)}, path.read_bytes(), fault == "cut")

    def _answer(self, status, headers, body=b"", is_cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)


def _etag(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()
