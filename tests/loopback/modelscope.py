"""ModelScope's routes."""

import base64
import re
from typing import ClassVar

from loopback.server import USER, Hub, RefusalError, Repository, sha256

REPO = "(models|datasets)/([^/]+/[^/]+)"
PRIVATE, LISTING_LIMIT, MOST_ACTIONS = 1, 3000, 2000
PLACEHOLDER = "---\nlicense: other\n---\n### 当前模型的贡献者未提供更加详细的模型介绍。\n".encode()


class ModelScope(Hub):
    name, branch, token = "ms", "master", "ms-LoopbackSecret4567"
    routes: ClassVar = {
        "GET /openapi/v1/users/me": "whoami",
        f"GET /openapi/v1/{REPO}": "info",
        "POST /api/v1/(models|datasets)": "create",
        f"GET /api/v1/{REPO}/revisions": "revisions",
        f"POST /api/v1/{REPO}/repo/tag": "add_tag",
        f"GET /api/v1/{REPO}/repo/(?:files|tree)": "tree",
        f"(?:GET|HEAD) /api/v1/{REPO}/repo": "download",
        f"POST /api/v1/repos/{REPO}/info/lfs/objects/batch": "batch",
        f"POST /api/v1/repos/{REPO}/commit/(.+)": "commit",
        "PUT /blobs/(.+)": "put_blob",
    }

    def refusal(self, refusal):
        return {"Code": refusal.status, "Success": False, "Message": refusal.message}

    def whoami(self, request):
        self.authenticate(request)
        return {"success": True, "data": {"username": USER}}

    def info(self, request, kind, repo_id):
        return {"success": True, "data": {"id": repo_id, "private": self.open(request, kind, repo_id).private}}

    def create(self, request, kind):
        self.authenticate(request)
        form = dict(re.findall(r'name="(\w+)"\r\n\r\n(.*?)\r\n', request.body.decode()))
        asked = form or request.json()
        repo_id = f"{asked.get('Path') or asked['Owner']}/{asked['Name']}"
        if not repo_id.startswith(f"{USER}/"):
            raise RefusalError(403, "not your organization")
        if (kind, repo_id) in self.repos:
            raise RefusalError(409, "the repo exists")
        self.repos[kind, repo_id] = Repository(int(asked["Visibility"]) == PRIVATE, self.branch, asked["License"])
        self.seed(repo_id, {"README.md": PLACEHOLDER}, kind=kind)
        return _data({})

    def revisions(self, request, kind, repo_id):
        repo = self.open(request, kind, repo_id)
        refs = {"Branches": repo.branches, "Tags": repo.tags}
        return _data({"RevisionMap": {key: [{"Revision": name} for name in names] for key, names in refs.items()}})

    def add_tag(self, request, kind, repo_id):
        self.open(request, kind, repo_id, writing=True).add_tag(request.json()["TagName"], request.json()["Ref"])
        return _data({})

    def tree(self, request, kind, repo_id):
        files, query = self.open(request, kind, repo_id).files(request.query.get("Revision")), request.query
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"Path": name, "Type": "tree", "Size": 0} for name in folders]
        entries += [{"Path": n, "Type": "blob", "Size": len(b), "Sha256": sha256(b)} for n, b in sorted(files.items())]
        if root := query.get("Root", "").strip("/"):
            entries = [entry for entry in entries if entry["Path"].startswith(f"{root}/")]
        if query.get("Recursive", "true").lower() == "false":
            entries = [entry for entry in entries if entry["Path"].rpartition("/")[0] == root]
        size, page = int(query.get("PageSize", LISTING_LIMIT)), int(query.get("PageNumber", 1))
        return _data({"Files": entries[(page - 1) * size : page * size]})

    def download(self, request, kind, repo_id):
        files, name = self.open(request, kind, repo_id).files(request.query.get("Revision")), request.query["FilePath"]
        if name not in files:
            raise RefusalError(404, "no such file")
        self.downloaded.add(name)
        return files[name]

    def batch(self, request, kind, repo_id):
        self.open(request, kind, repo_id, writing=True)
        missing = [blob["oid"] for blob in request.json()["objects"] if blob["oid"] not in self.blobs]
        return _data(
            {"objects": [{"oid": o, "actions": {"upload": {"href": f"{self.url}/blobs/{o}"}}} for o in missing]}
        )

    def commit(self, request, kind, repo_id, revision):
        repo, asked, adds = self.open(request, kind, repo_id, writing=True), request.json(), {}
        repo.sha(revision)
        if len(asked["actions"]) > MOST_ACTIONS:
            raise RefusalError(422, "too many actions")
        for action in asked["actions"]:
            if action["action"] == "create":
                is_large = action["type"] == "lfs"
                adds[action["path"]] = (
                    self.take_blob(repo, action["sha256"]) if is_large else base64.b64decode(action["content"])
                )
        deletes = [action["path"] for action in asked["actions"] if action["action"] == "delete"]
        if not request.ignored:
            repo.commit(revision, adds, deletes, asked["commit_message"])
        return _data({})


def _data(content):
    return {"Code": 200, "Success": True, "Data": content}
