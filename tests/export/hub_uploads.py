"""Takes uploads as the Hugging Face Hub does, as far as its client asks."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from tests.data import hub_stand_in


class Handler(hub_stand_in.Handler):
    def do_GET(self):
        repo = self.path.removeprefix("/api/models/").partition("?")[0]
        if repo not in self.server.repos:
            return self.reply(404, X_Error_Code="RepoNotFound")
        return self.reply(200, {"id": repo, "private": self.server.repos[repo]["private"]})

    def create(self, request):
        repo = f"{request['organization'] or 'me'}/{request['name']}"
        if request["organization"] == "others":
            return self.reply(401, {"error": "Invalid token"})
        status = 409 if repo in self.server.repos else 200
        is_private = request.get("private", request.get("visibility") == "private")
        self.server.repos.setdefault(repo, {"private": is_private, "files": {}})
        return self.reply(status, {"url": f"{self.server.address}/{repo}"})

    def commit(self, repo, lines):
        if repo.endswith("full"):
            return self.reply(403, {"error": "Storage limit reached"})
        files = (line["value"] for line in map(json.loads, lines) if line["key"] == "file")
        self.server.repos[repo]["files"] |= {
            file["path"]: base64.b64decode(file["content"]) for file in files
        }
        commit = hub_stand_in.COMMIT
        return self.reply(
            200, {"commitUrl": f"{self.server.address}/{repo}/commit/{commit}", "commitOid": commit}
        )

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            return self.create(json.loads(body))
        if self.path == "/api/validate-yaml":
            return self.reply(200, {})
        repo, action = re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", self.path).groups()
        if action == "commit":
            return self.commit(repo, body.splitlines())
        modes = {"uploadMode": "regular", "shouldIgnore": False}
        return self.reply(
            200, {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
        )


@contextmanager
def taking_uploads():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.address = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
