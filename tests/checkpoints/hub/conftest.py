"""A stand-in for the Hub on this machine, which huggingface_hub is pointed at."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

_ROUTE = re.compile(
    r"(?P<api>/api/models)?/(?P<repository>[^/]+/[^/]+)"
    r"(?:/(?P<verb>revision|tree|resolve)/(?P<revision>[^/]+)(?:/(?P<file>.+))?)?"
)


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class Hub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        #: The commit of each (repository, revision), and the files of each commit.
        self.revisions, self.commits = {}, {}
        self.fetched, self.requests = [], 0
        #: By repository: the token that its files need.
        self.gates = {}
        #: How it fails: "drop" closes each connection, and a number is the status that it sends.
        self.fault = None

    def publish(self, repository, files, revision="main"):
        """`files` is a folder, or a dict of bytes, text and paths. Returns the hf:// name."""
        if isinstance(files, Path):
            found = [path for path in files.rglob("*") if path.is_file()]
            files = {path.relative_to(files).as_posix(): path for path in found}
        files = {name: x.read_bytes() if isinstance(x, Path) else x for name, x in files.items()}
        files = {name: x.encode() if isinstance(x, str) else x for name, x in files.items()}
        commit = _hash(repr((repository, files)).encode())
        self.commits[commit] = files
        self.revisions[repository, revision] = self.revisions[repository, commit] = commit
        return f"hf://{repository}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, found = self.server, _ROUTE.fullmatch(urlsplit(self.path).path)
        hub.requests += 1
        if hub.fault:
            return None if hub.fault == "drop" else self.answer(hub.fault)
        repository, revision = found["repository"], unquote(found["revision"] or "main")
        if all(repository != known for known, _ in hub.revisions):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if (commit := hub.revisions.get((repository, revision))) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if found["verb"] == "tree":
            rows = [{"path": n, "size": len(x), "oid": _hash(x)} for n, x in files.items()]
            return self.answer(200, body=json.dumps([x | {"type": "file"} for x in rows]).encode())
        if found["api"]:
            return self.answer(200, body=json.dumps({"id": repository, "sha": commit}).encode())
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if hub.gates.get(repository, token) != token:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        data = files[name := unquote(found["file"])]
        if self.command == "GET":
            hub.fetched.append(name)
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{_hash(data)}"'}, data)

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def go_offline(hub, monkeypatch):
    return lambda: monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
