"""Hugging Face's routes, with large files over LFS."""

import base64
import fnmatch
import hashlib
import json
from typing import ClassVar

import yaml

from loopback.server import USER, Hub, RefusalError, Repository, sha256

API = "/api/(models|datasets)/([^/]+/[^/]+)"
WEB = "/(datasets/)?([^/]+/[^/]+)"
PAGE = 5


class HuggingFace(Hub):
    name, branch, token = "hf", "main", "hf_LoopbackSecret0123"
    role = "write"
    routes: ClassVar = {
        "GET /api/whoami-v2": "whoami",
        "POST /api/repos/create": "create",
        "POST /api/validate-yaml": "validate",
        f"GET {API}(?:/revision/(.+))?": "info",
        f"POST {API}/branch/(.+)": "add_branch",
        f"GET {API}/refs": "refs",
        f"POST {API}/tag/(.+)": "add_tag",
        f"DELETE {API}/tag/(.+)": "delete_tag",
        f"GET {API}/tree/(.+)": "tree",
        f"POST {API}/preupload/(.+)": "preupload",
        f"POST {API}/commit/(.+)": "commit",
        rf"POST {WEB}\.git/info/lfs/objects/batch": "batch",
        "PUT /blobs/(.+)": "put_blob",
        f"(?:GET|HEAD) {WEB}/resolve/([^/]+)/(.+)": "download",
    }

    def refusal(self, refusal):
        return {"error": refusal.message, "url": getattr(refusal, "url", "")}

    def whoami(self, request):
        self.authenticate(request)
        return {"name": USER, "auth": {"accessToken": {"role": self.role}}}

    def create(self, request):
        self.authenticate(request)
        asked = request.json()
        repo_id, kind = f"{asked['organization'] or USER}/{asked['name']}", f"{asked.get('type') or 'model'}s"
        if not repo_id.startswith(f"{USER}/"):
            raise RefusalError(403, "not your organization")
        private = asked.get("visibility") == "private" or bool(asked.get("private"))
        self.repos.setdefault((kind, repo_id), Repository(private, self.branch))
        return {"url": f"{self.url}/{'datasets/' * (kind == 'datasets')}{repo_id}"}

    def validate(self, request):
        text = request.json()["content"]
        metadata = yaml.safe_load(text.split("---\n")[1]) if text.startswith("---\n") else {}
        if str(metadata.get("base_model", "")).count("/") > 1:
            raise RefusalError(400, "base_model is not a repo id")
        return {"errors": [], "warnings": []}

    def info(self, request, kind, repo_id, revision):
        repo = self.open(request, kind, repo_id)
        siblings = [{"rfilename": name} for name in repo.files(revision)]
        return {"id": repo_id, "sha": repo.sha(revision), "private": repo.private, "siblings": siblings}

    def add_branch(self, request, kind, repo_id, branch):
        repo = self.open(request, kind, repo_id, writing=True)
        if branch in repo.branches:
            raise RefusalError(409, "the branch exists")
        repo.branches[branch] = repo.sha(None)
        return {}

    def refs(self, request, kind, repo_id):
        def listed(place, refs):
            return [{"name": name, "ref": f"refs/{place}/{name}", "targetCommit": sha} for name, sha in refs.items()]

        repo = self.open(request, kind, repo_id)
        return {"branches": listed("heads", repo.branches), "tags": listed("tags", repo.tags), "converts": []}

    def add_tag(self, request, kind, repo_id, revision):
        self.open(request, kind, repo_id, writing=True).add_tag(request.json()["tag"], revision)
        return {}

    def delete_tag(self, request, kind, repo_id, tag):
        if self.open(request, kind, repo_id, writing=True).tags.pop(tag, None) is None:
            raise RefusalError(404, "no such tag", "RevisionNotFound")
        return {}

    def tree(self, request, kind, repo_id, revision):
        repo, start = self.open(request, kind, repo_id), int(request.query.get("cursor", 0))
        revision, _, inside = revision.partition("/")
        files = {name: body for name, body in repo.files(revision).items() if name.startswith(inside)}
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
        for name, body in sorted(files.items()):
            entries.append({"type": "file", "path": name, "size": len(body), "oid": _git_id(body)})
            if sha256(body) in repo.large:
                entries[-1] |= {"oid": "1" * 40, "lfs": {"oid": sha256(body), "size": len(body), "pointerSize": 130}}
        more = {"Link": f'<{self.url}{request.path}?recursive=true&cursor={start + PAGE}>; rel="next"'}
        return entries[start : start + PAGE], more if start + PAGE < len(entries) else {}

    def preupload(self, request, kind, repo_id, revision):
        held = self.open(request, kind, repo_id, writing=True).files(revision)
        tracked = [line.split()[0] for line in held.get(".gitattributes", b"").decode().splitlines() if "=lfs" in line]

        def mode(file):
            named = any(fnmatch.fnmatch(file["path"], pattern) for pattern in tracked)
            return "lfs" if named or b"\0" in base64.b64decode(file["sample"]) else "regular"

        files = request.json()["files"]
        return {"files": [{"path": file["path"], "uploadMode": mode(file), "shouldIgnore": False} for file in files]}

    def batch(self, request, dataset, repo_id):
        self.open(request, "datasets" if dataset else "models", repo_id, writing=True)
        objects = request.json()["objects"]
        for blob in objects:
            if blob["oid"] not in self.blobs:
                blob["actions"] = {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}
        return {"objects": objects}

    def commit(self, request, kind, repo_id, revision):
        repo, adds, deletes, message = self.open(request, kind, repo_id, writing=True), {}, [], ""
        for line in request.body.splitlines():
            key, value = json.loads(line).values()
            if key == "header":
                message = value["summary"]
            elif key == "file":
                adds[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                adds[value["path"]] = self.take_blob(repo, value["oid"])
            elif key == "deletedFile" and value["path"] in repo.files(revision):
                deletes.append(value["path"])
            else:
                raise RefusalError(404, "A file with this name doesn't exist", "EntryNotFound")
        sha = repo.sha(revision) if request.ignored else repo.commit(revision, adds, deletes, message)
        return {"commitOid": sha, "commitUrl": f"{self.url}/{repo_id}/commit/{sha}"}

    def download(self, request, dataset, repo_id, revision, name):
        repo = self.open(request, "datasets" if dataset else "models", repo_id)
        if (body := repo.files(revision).get(name)) is None:
            raise RefusalError(404, "no such file", "EntryNotFound")
        if request.method == "GET":
            self.downloaded.add(name)
        tag = sha256(body) if sha256(body) in repo.large else _git_id(body)
        return body, {"X-Repo-Commit": repo.sha(revision), "ETag": f'"{tag}"'}


def _git_id(body):
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()
