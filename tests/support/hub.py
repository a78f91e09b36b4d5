"""A Hugging Face hub on localhost, which serves folders and records what was downloaded."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit

GATE = "Access to this model is restricted. You must have access to it and be authenticated."
TOKEN = "hf_letmein"


def commit_of(folder):
    return hashlib.sha1(bytes(folder)).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        listing = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(.+))?()", path)
        asked = listing or re.fullmatch(r"/(\w+/\w+)/resolve/([^/]+)/(.+)", path)
        if not asked or asked[1] not in hub.models:
            return self._send(401, X_Error_Code="RepoNotFound")
        name, revision, file = asked.groups()
        branches = hub.models[name]
        folder = (branches | {commit_of(f): f for f in branches.values()}).get(revision or "main")
        if folder is None:
            return self._send(404, X_Error_Code="RevisionNotFound")
        if listing:
            files = [found for found in folder.rglob("*") if found.is_file()]
            siblings = [
                {"rfilename": str(f.relative_to(folder)), "size": f.stat().st_size} for f in files
            ]
            info = {"id": name, "sha": commit_of(folder), "siblings": siblings}
            return self._send(200, json.dumps(info).encode())
        if name in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send(401, X_Error_Code="GatedRepo", X_Error_Message=GATE)
        if file in hub.broken:
            return self._send(400, X_Error_Message="The file is out of order.")
        if self.command == "GET":
            hub.downloads.append(file)
        data = (folder / file).read_bytes()
        etag = hashlib.sha1(file.encode() + data).hexdigest()
        self._send(200, data, ETag=f'"{etag}"', X_Repo_Commit=commit_of(folder))

    do_HEAD = do_GET


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models = {}  # For each name, the folder of each branch.
        self.gated, self.broken, self.downloads = set(), set(), []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def stop(self):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def serving(monkeypatch, cache):
    """Starts a hub, and points this process and its children at it and at an empty cache."""
    from huggingface_hub import constants, file_download, hf_api

    hub = Hub()
    urls = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
    for module in (constants, file_download):  # Older releases keep a copy in the second.
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", urls, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.endpoint)
    variables = {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": 0}
    for name, value in (variables | {"HF_TOKEN": "hf_other", "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    try:
        assert file_download.hf_hub_url("org/model", "file").startswith(hub.endpoint)
        yield hub
    finally:
        hub.stop()
