"""What both hubs share: repos, commits, large files, and injected faults."""

import hashlib
import json
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

USER = "me"


@dataclass
class Fault:
    """Applies to the next `times` requests whose "METHOD path" matches `on`."""

    on: str
    times: float = 1
    status: int | None = None
    headers: dict = field(default_factory=dict)
    message: str = "fault"
    before: Callable | None = None
    drops: str | None = None
    """The connection: "midway" through the body, or "after" the request has taken effect."""
    midway: Callable | None = None
    """Called when half of the body has been read."""
    ignores: bool = False
    """Answers a commit with success, and changes nothing."""


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    time: float
    ignored: bool = False

    def json(self):
        return json.loads(self.body)


class RefusalError(Exception):
    def __init__(self, status, message, code=""):
        self.status, self.message, self.code = status, message, code


class Repository:
    def __init__(self, private, branch, licence=None):
        self.private, self.licence, self.default = private, licence, branch
        self.branches, self.trees, self.messages, self.large = {}, {}, [], set()
        self.tags = {}
        self.commit(branch, {}, (), None)

    def commit(self, branch, adds, deletes, message):
        tree = {
            name: body for name, body in self.trees.get(self.branches.get(branch), {}).items() if name not in deletes
        }
        self.branches[branch] = sha = hashlib.sha1(f"{len(self.trees)}".encode()).hexdigest()
        self.trees[sha] = tree | adds
        self.messages += [message] if message else []
        return sha

    def sha(self, revision):
        if (sha := (self.tags | self.branches).get(revision or self.default, revision)) not in self.trees:
            raise RefusalError(404, "no such revision", "RevisionNotFound")
        return sha

    def add_tag(self, name, revision):
        if name in self.tags:
            raise RefusalError(409, "the tag exists")
        self.tags[name] = self.sha(revision)

    def files(self, revision=None):
        return self.trees[self.sha(revision)]


class Hub(ThreadingHTTPServer):
    name = branch = token = ""
    bytes_per_second = None
    """The speed of the link to it, which all requests share."""
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.faults, self.requests, self.downloaded = {}, {}, [], [], set()
        self.lock, self._link = threading.Lock(), threading.Lock()

    def seed(self, repo_id, files, *, private=False, kind="models", branch=None):
        repo = self.repos.setdefault((kind, repo_id), Repository(private, self.branch))
        repo.commit(branch or self.branch, dict(files), (), None)
        repo.large |= {sha256(body) for name, body in files.items() if name.endswith((".safetensors", ".bin"))}
        return repo

    def repo(self, repo_id):
        return self.repos["models", repo_id]

    def go_down(self):
        self.faults.append(Fault(".*", float("inf"), 503))

    def receive(self, stream, size):
        if self.bytes_per_second is None:
            return stream.read(size)
        body = bytearray()
        while block := stream.read(min(size - len(body), 2**15)):
            body += block
            with self._link:
                time.sleep(len(block) / self.bytes_per_second)
        return bytes(body)

    def sent(self, pattern):
        return [request for request in self.requests if re.search(pattern, f"{request.method} {request.path}")]

    def open(self, request, kind, repo_id, *, writing=False):
        repo = self.repos.get((kind, repo_id))
        if writing:
            self.authenticate(request)
        if repo is None or (repo.private and self.token not in request.headers.get("Authorization", "")):
            raise RefusalError(404, "no such repo", "RepoNotFound")
        if writing and not repo_id.startswith(f"{USER}/"):
            raise RefusalError(403, "not your repo")
        return repo

    def authenticate(self, request):
        if (given := request.headers.get("Authorization", "")) != f"Bearer {self.token}":
            raise RefusalError(401, f"bad credentials: {given}")  # as careless as a real server may be

    def put_blob(self, request, oid):
        if sha256(request.body) != oid:
            raise RefusalError(400, "the blob has another hash")
        self.blobs[oid] = request.body
        return {}

    def take_blob(self, repo, oid):
        if oid not in self.blobs:
            raise RefusalError(400, "the blob was never uploaded")
        repo.large.add(oid)
        return self.blobs[oid]

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a client that was killed
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        hub, url, length = self.server, urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        with hub.lock:
            line = f"{self.command} {unquote(url.path)}"
            fault = next((fault for fault in hub.faults if fault.times and re.search(fault.on, line)), Fault(""))
            fault.times -= 1
        body = hub.receive(self.rfile, length // 2)
        if fault.midway:
            fault.midway()
        if fault.drops != "midway":
            body += hub.receive(self.rfile, length - len(body))
        request = Request(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers, body, time.time())
        request.ignored = fault.ignores
        hub.requests.append(request)
        if fault.before:
            fault.before()
        if len(body) < length:
            return
        try:
            if fault.status:
                raise RefusalError(fault.status, fault.message)
            status, (answer, headers) = 200, self.route(request, line)
        except RefusalError as refusal:
            status, answer = refusal.status, hub.refusal(refusal)
            headers = {"X-Error-Code": refusal.code, **fault.headers}
        if fault.drops == "after":
            return
        answer = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(answer), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def route(self, request, line):
        for pattern, method in self.server.routes.items():
            if match := re.fullmatch(pattern, line):
                with self.server.lock:
                    answer = getattr(self.server, method)(request, *match.groups())
                return answer if isinstance(answer, tuple) else (answer, {})
        raise RefusalError(404, "no such route")

    def log_message(self, *_):
        pass


def sha256(body):
    return hashlib.sha256(body).hexdigest()


@contextmanager
def serving(kind, tls=None):
    with kind() as hub:
        if tls:
            hub.socket, hub.url = tls.wrap_socket(hub.socket, server_side=True), hub.url.replace("http", "https")
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
