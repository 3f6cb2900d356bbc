"""A server on loopback that speaks the download side of both hubs' protocols."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPO = "acme/tiny"
COMMIT = "c0ffee" * 6 + "c0de"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        url = urlsplit(self.path)
        path, query = unquote(url.path), {key: values[0] for key, values in parse_qs(url.query).items()}
        files = self.server.files
        if self.server.status != 200:
            self._send(b"{}", self.server.status)
        elif path.startswith(f"/api/v1/models/{REPO}/repo") and query.get("Revision") in ("master", "v1"):
            listing = [
                {"Path": name, "Type": "blob", "Size": len(body), "Sha256": hashlib.sha256(body).hexdigest()}
                for name, body in files.items()
            ]
            answer = {"Code": 200, "Success": True, "Data": {"Files": listing}}
            self._send(answer if path.endswith("/files") else self._download(query["FilePath"]))
        elif re.fullmatch(f"/api/models/{REPO}(/revision/(main|{COMMIT}))?", path):
            self._send({"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        elif path.startswith(f"/api/models/{REPO}/tree/"):
            self._send([{"type": "file", "path": n, "size": len(b), "oid": _oid(b)} for n, b in files.items()])
        elif match := re.fullmatch(f"/{REPO}/resolve/(?:main|{COMMIT})/(.+)", path):
            self._send(self._download(match[1]), headers={"X-Repo-Commit": COMMIT, "ETag": _oid(files[match[1]])})
        else:
            code = "RevisionNotFound" if REPO in path else "RepoNotFound"
            self._send({"Code": 404, "Message": "not found"}, 404, {"X-Error-Code": code})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _download(self, name):
        self.server.downloaded.add(name)
        return self.server.files[name]

    def _send(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _oid(body):
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()


@contextmanager
def serving(folder):
    """Set `status` for an outage; read `requests` and `downloaded`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.files |= {"pytorch_model.bin": b"the same weights", "onnx/config.json": b"{}", "code.py": b"pass"}
        server.status, server.requests, server.downloaded = 200, [], set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
