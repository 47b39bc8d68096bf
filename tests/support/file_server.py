"""A server on the loopback address for downloads, which can drop connections, and which speaks the Hub's protocol."""

import hashlib
import io
import json
import re
import tarfile
import threading
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from support.pocket import POCKET


def contents(name):
    """One of the pocket folders, as files to serve."""
    return {path.name: path.read_bytes() for path in (POCKET / name).iterdir()}


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as out:
        for name, content in members.items():
            out.writestr(name, content)
    return data.getvalue()


def tar(members, mode="w"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as out:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            out.addfile(member, io.BytesIO(content))
    return data.getvalue()


def commit_of(files):
    return hashlib.sha1(b"".join(name.encode() + data for name, data in sorted(files.items()))).hexdigest()


def redirect(location, status=302):
    return lambda handler: handler.reply(status, headers={"Location": location})


def plain(data, **headers):
    """A route with no ETag, which ignores conditions and ranges. `Last_Modified` stands for `Last-Modified`."""
    return lambda handler: handler.reply(200, data, {name.replace("_", "-"): value for name, value in headers.items()})


def silent(handler):
    """A route that waits until the client leaves."""
    handler.connection.recv(1)


class Held:
    """A route that sends half of its file, and the rest when `go` is set."""

    def __init__(self, data):
        self.data, self.asked, self.go, self.dropped = data, threading.Event(), threading.Event(), threading.Event()

    def __call__(self, handler):
        handler.reply(200, self.data, cut=len(self.data) // 2)
        self.asked.set()
        handler.connection.settimeout(0.01)
        while not self.go.is_set():
            with suppress(TimeoutError):
                if not handler.connection.recv(1):
                    return self.dropped.set()
        handler.connection.settimeout(None)
        return handler.wfile.write(self.data[len(self.data) // 2 :])


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.seen.append((self.path, self.headers))
        if path in self.server.routes:
            with suppress(ConnectionError):
                self.server.routes[path](self)
            return None
        if self.server.busy and (path in self.server.files or path.startswith("/api/models")):
            wait = self.server.busy.pop(0)
            return self.reply(429, headers=wait if isinstance(wait, dict) else {"Retry-After": wait})
        if path in self.server.files:
            return self.send_file(path, self.server.files[path])
        found = re.fullmatch(r"(/api/models)?/(\w+/[\w-]+)(?:/(?:revision|tree|resolve)/(\w[\w-]*)/?(.*))?", path)
        api, name, revision, file = found.groups() if found else (None, None, None, None)
        if name == "test/gated":
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        if name in self.server.private and "Authorization" not in self.headers:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if name not in self.server.repositories:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        branches = self.server.repositories[name]
        commits = {commit_of(files): branch for branch, files in branches.items()}
        branch = commits.get(revision, revision or "main")
        if branch not in branches:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = commit_of(branches[branch]), branches[branch]
        if not api:
            return self.send_file(file, files[file], {"X-Repo-Commit": commit})
        tree = [
            {"type": "file", "path": n, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for n, data in files.items()
        ]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.reply(200, json.dumps(tree if "/tree/" in path else info).encode())

    def send_file(self, name, data, headers=()):
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', **dict(headers)}
        if self.headers.get("If-None-Match") == headers["ETag"]:
            self.reply(304, headers=headers)
            return
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if self.headers.get("If-Range", headers["ETag"]) != headers["ETag"]:
            wanted = None
        start, stop = (int(wanted[1]), int(wanted[2] or len(data) - 1) + 1) if wanted else (0, len(data))
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        cut = None
        if self.command == "GET":
            self.server.sent.append((name, start))
            cut = self.server.cuts.pop(0) if self.server.cuts and len(data) > 500_000 else None
        self.reply(206 if wanted else 200, data[start:stop], headers, cut)

    def reply(self, status, body=b"", headers=(), cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])


@contextmanager
def file_server(tls=None):
    """`files` and `repositories` are what it serves. `cuts` are the byte counts after which large replies break.

    `busy` holds a 429's Retry-After, or all its headers, for each of the next requests.
    The repositories in `private` need a token. `routes` are functions of the handler, by path.
    `seen` has every request's target and headers.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.repositories, server.cuts, server.sent = {}, {}, [], []
        server.busy, server.private = [], set()
        server.routes, server.seen = {}, []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
