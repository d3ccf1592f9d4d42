"""A stand-in for the hub on the loopback interface, with repositories that have commits."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "someone/notes"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}

    def commit(self, files, repository=f"datasets/{NAME}"):
        """Make these files, as text or bytes, the repository's main branch. A model's is named by its id alone."""
        contents = {name: own.encode() if isinstance(own, str) else own for name, own in files.items()}
        sha = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repositories.setdefault(repository, {})[sha] = contents
        return sha


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(?:/api(?:/models)?)?/((?:datasets/)?[\w-]+/[\w-]+)(?:/([\w-]+)/(\w+)/?(.*))?", path)
        repository, action, revision, name = match.groups() if match else (None,) * 4
        commits = self.server.repositories.get(repository, {})
        sha = next(reversed(commits), "none") if revision in (None, "main") else revision
        files = commits.get(sha)
        if files is None or (action in ("resolve", "tree") and name and name not in files):
            return self._send(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
        entries = [
            {"type": "file", "path": own, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for own, content in files.items()
        ]
        if action == "resolve":
            content, status = files[name], 200
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                content, status = content[int(wanted[1]) : int(wanted[2] or len(content)) + 1], 206
            return self._send(content, status, {"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": sha})
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            entries = [entry for entry in entries if entry["path"] in asked]
        info = {
            "id": repository.removeprefix("datasets/"),
            "sha": sha,
            "siblings": [{"rfilename": own} for own in files],
        }
        return self._send(json.dumps(entries if action in ("tree", "paths-info") else info).encode(), 200, {})

    do_HEAD = do_POST = do_GET

    def _send(self, content, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch):
    """The hub's clients in this process are pointed at it, and at nothing else."""
    import datasets
    from huggingface_hub import HfFileSystem, constants

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        # transformers keeps one client, with the endpoint that it was made with.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        go_offline(monkeypatch, False)
        try:
            yield hub
        finally:
            hub.shutdown()
            HfFileSystem.clear_instance_cache()


def go_offline(monkeypatch, offline=True):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", offline)
