"""As much of the Hub as pushing and loading use, on loopback. It is written from the client's side, not the Hub's."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in_token"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.commits, self.blobs, self.downloads = {}, {}, {}, []
        #: For each commit, its title, and its own id followed by those before it.
        self.titles, self.history = {}, {}
        #: Requests whose path holds this are cut off.
        self.drops = None
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def commit(self, repo, branch, files, title="Upload files"):
        sha = hashlib.sha1(f"{len(self.commits)}".encode()).hexdigest()
        self.titles[sha] = title
        self.history[sha] = [sha, *self.history.get(self.repos[repo]["branches"].get(branch), [])]
        self.commits[sha], self.repos[repo]["branches"][branch] = files, sha
        return sha

    def create(self, repo, private=False, files=None):
        self.repos[repo] = {"private": private, "branches": {}}
        self.commit(repo, "main", {".gitattributes": b""} | (files or {}))

    def files(self, repo, revision="main"):
        return self.commits[self.repos[repo]["branches"].get(revision, revision)]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, status, content=b"", **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_any(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if hub.drops and hub.drops in path:
            return self.connection.close()
        if self.command == "PUT":
            hub.blobs[path.rpartition("/")[2]] = body
            return self.answer(200)
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "POST" and not is_known:
            return self.answer(401, {"error": "Invalid credentials"})
        if path == "/api/validate-yaml":
            return self.answer(200, {"errors": [], "warnings": []})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'me'}/{request['name']}"
            status = 409 if repo in hub.repos else 200
            if status == 200:
                hub.create(repo, bool(request.get("private")) or request.get("visibility") == "private")
            return self.answer(status, {"url": f"{hub.url}/{repo}"})
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/?(.*))?", path)
        if not found or found[1] not in hub.repos or (hub.repos[found[1]]["private"] and not is_known):
            return self.answer(401, X_Error_Code="RepoNotFound")
        return getattr(self, f"on_{found[2] or 'revision'}")(hub, found[1], found[3] or "main", body)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def on_revision(self, hub, repo, revision, body):
        if revision not in hub.repos[repo]["branches"] and revision not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        siblings = [{"rfilename": name, "size": len(content)} for name, content in hub.files(repo, revision).items()]
        sha = hub.repos[repo]["branches"].get(revision, revision)
        access = {"private": hub.repos[repo]["private"], "gated": hub.repos[repo].get("gated", False)}
        return self.answer(200, {"id": repo, "sha": sha, "siblings": siblings, **access})

    def on_refs(self, hub, repo, rest, body):
        branches = hub.repos[repo]["branches"].items()
        refs = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha} for name, sha in branches]
        self.answer(200, {"branches": refs, "converts": [], "tags": []})

    def on_commits(self, hub, repo, branch, body):
        rest = {"authors": [], "date": "2027-01-01T00:00:00.000Z", "message": ""}
        history = hub.history[hub.repos[repo]["branches"][branch]]
        self.answer(200, [{"id": sha, "title": hub.titles[sha], **rest} for sha in history])

    def on_tree(self, hub, repo, rest, body):
        revision, _, folder = rest.partition("/")
        files = {name: content for name, content in hub.files(repo, revision).items() if name.startswith(folder)}
        self.answer(200, [{"type": "file", "path": n, "size": len(c), "oid": _tag(c)} for n, c in files.items()])

    def on_branch(self, hub, repo, branch, body):
        branches = hub.repos[repo]["branches"]
        status = 409 if branch in branches else 200
        branches.setdefault(branch, branches["main"])
        self.answer(status, {})

    def on_preupload(self, hub, repo, revision, body):
        modes = {file["path"]: file["path"].endswith((".safetensors", ".png")) for file in json.loads(body)["files"]}
        files = [
            {"path": p, "uploadMode": "lfs" if lfs else "regular", "shouldIgnore": False} for p, lfs in modes.items()
        ]
        self.answer(200, {"files": files})

    def on_info(self, hub, repo, rest, body):
        objects = json.loads(body)["objects"]
        uploads = [each | {"actions": {"upload": {"href": f"{hub.url}/upload/{each['oid']}"}}} for each in objects]
        self.answer(200, {"transfer": "basic", "objects": uploads})

    def on_commit(self, hub, repo, branch, body):
        files = dict(hub.files(repo, branch))
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit") not in (None, hub.repos[repo]["branches"][branch]):
                return self.answer(412, {"error": "A commit has happened since"})
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = base64.b64decode(value["content"]) if kind == "file" else hub.blobs[value["oid"]]
        sha = hub.commit(repo, branch, files, json.loads(body.splitlines()[0])["value"]["summary"])
        return self.answer(200, {"commitUrl": f"{hub.url}/{repo}/commit/{sha}", "commitOid": sha})

    def on_resolve(self, hub, repo, rest, body):
        revision, _, name = rest.partition("/")
        sha = hub.repos[repo]["branches"].get(revision, revision)
        if sha not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if (content := hub.commits[sha].get(name)) is None:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, content[int(part[1]) : int(part[2]) + 1])
        hub.downloads += [name] * (self.command == "GET")
        return self.answer(200, content, X_Repo_Commit=sha, ETag=f'"{_tag(content)}"')


def _tag(content):
    return hashlib.sha1(content).hexdigest()
