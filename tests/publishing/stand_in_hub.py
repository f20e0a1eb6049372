"""As much of the Hub as its real client needs to push a model and to load one."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

WRITER, READER = "hf_may_write_secret", "hf_may_read_secret"


class StandInHub(ThreadingHTTPServer):
    """Weights go through its large-file storage, as on the Hub."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.licences, self.blobs = {}, {}, {}, {}
        self.commits = []  # (repository, the files that it changed)
        self.revisions = {}  # of each repository's last commit
        self.loses_weights = False

    def head(self, name):
        return hashlib.sha1(repr((name, len(self.commits))).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        path = unquote(self.path.partition("?")[0])
        for pattern, route in ROUTES.items():
            if found := re.fullmatch(pattern.replace("NAME", r"([\w.-]+/[\w.-]+)"), path):
                return route(self, *found.groups())
        return self.send(404, {"error": "no such route"})

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def send(self, status, content, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def refuses_to_write(self):
        if self.token != WRITER:
            self.send(403 if self.token == READER else 401, {"error": "no write access"})
        return self.token != WRITER

    def hides(self, name):
        hub = self.server
        if hidden := name not in hub.files or (hub.private.get(name) and self.token not in (WRITER, READER)):
            self.send(404, {"error": "not found"}, X_Error_Code="RepoNotFound")
        return hidden

    def create(self):
        if not self.refuses_to_write():
            hub, asked = self.server, json.loads(self.body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            hub.private.setdefault(name, asked.get("visibility") == "private" or bool(asked.get("private")))
            self.send(409 if name in hub.files else 200, {"url": f"{hub.url}/{name}"})
            hub.files.setdefault(name, {})

    def check_access(self, _name):
        if not self.refuses_to_write():
            self.send(200, {})

    def describe(self, name):
        if not self.hides(name):
            hub = self.server
            facts = {"id": name, "private": hub.private.get(name, False), "sha": hub.head(name)}
            siblings = [{"rfilename": path} for path in hub.files[name]]
            self.send(200, facts | {"siblings": siblings, "cardData": {"license": hub.licences.get(name)}})

    def list_files(self, name, folder):
        if not self.hides(name):
            paths = [path for path in self.server.files[name] if path.startswith((folder or "/")[1:])]
            self.send(200, [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in paths])

    def plan_upload(self, _name):
        modes = [
            one | {"shouldIgnore": False, "uploadMode": "lfs" if one["size"] > 50_000 else "regular"}
            for one in json.loads(self.body)["files"]
        ]
        self.send(200, {"files": modes})

    def plan_storage(self, _name):
        objects = json.loads(self.body)["objects"]
        place = f"{self.server.url}/storage/"
        self.send(
            200, {"objects": [one | {"actions": {"upload": {"href": place + one["oid"]}}} for one in objects]}
        )

    def store(self, key):
        self.server.blobs[key] = self.body
        self.send(507 if self.server.loses_weights else 200, {})

    def commit(self, name, revision):
        if self.refuses_to_write():
            return
        hub, changed = self.server, {}
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del hub.files[name][value["path"]]
            elif kind != "header":
                changed[value["path"]] = (
                    hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        hub.files[name] |= changed
        hub.revisions[name] = revision
        hub.commits.append((name, changed))
        self.send(
            200, {"commitUrl": f"{hub.url}/{name}/commit/{hub.head(name)}", "commitOid": hub.head(name)}
        )

    def download(self, name, path):
        if self.hides(name):
            return
        revision = {"X_Repo_Commit": self.server.head(name)}
        if (content := self.server.files[name].get(path)) is None:
            self.send(404, {"error": "not found"}, X_Error_Code="EntryNotFound", **revision)
        else:
            self.send(200, content, ETag=hashlib.sha1(content).hexdigest(), **revision)


ROUTES = {
    "/api/repos/create": Handler.create,
    "/api/validate-yaml": lambda handler: handler.send(200, {}),
    "/api/models/NAME/auth-check/write": Handler.check_access,
    "/api/models/NAME(?:/revision/[^/]+)?": Handler.describe,
    "/api/models/NAME/tree/[^/]+(/.*)?": Handler.list_files,
    "/api/models/NAME/preupload/.+": Handler.plan_upload,
    "/api/models/NAME/commit/(.+)": Handler.commit,
    "/api/models/NAME/branch/.+": Handler.check_access,
    r"/NAME\.git/info/lfs/objects/batch": Handler.plan_storage,
    "/storage/(.+)": Handler.store,
    "/NAME/resolve/[^/]+/(.+)": Handler.download,
}
