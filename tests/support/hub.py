"""A Hugging Face hub on loopback, which can be told to misbehave."""

import hashlib
import json
import os
import re
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from localspec_registry.library import catalog

COMMIT = "c0ffee" + "0" * 34


class Hub:
    """`faults[file]` lists what goes wrong with its next GETs: a status, or a named fault.

    `faults["tree"]` is for listings, and `faults["search"]` for searches, which give the `facts`
    of each repo. `refusal` is a status and headers for every request.
    """

    def __init__(self):
        self.repos, self.faults, self.gated = {}, {}, set()
        self.requests, self.sent, self.refusal_headers = [], {}, {}
        self.ignores_ranges, self.redirect_to = False, None
        self.refusal, self.revisions, self.page_size = None, {"main", COMMIT}, 1000
        self.etag = lambda data: hashlib.sha256(data).hexdigest()
        self._pins, self.facts, self.searches = [], {}, []
        self.stalled, self.released = threading.Event(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def put(self, repo, name, data):
        """Until `close`, this process's catalog expects this content of a file that it pins."""
        data = data if isinstance(data, bytes) else data.read_bytes()
        self.repos.setdefault(repo, {})[name] = data
        if (entry := catalog.published_as(repo, name)) and entry.sha256:
            self._pins.append((entry, entry.sha256))
            vars(entry)["sha256"] = hashlib.sha256(data).hexdigest()

    def gets(self, name):
        return [h for method, path, h in self.requests if method == "GET" and path.endswith(name)]

    def close(self):
        for entry, sha256 in reversed(self._pins):
            vars(entry)["sha256"] = sha256
        self.released.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path, self.headers))
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/.*", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.*)", path)
        repo = (listing or file or [None, path])[1]
        if hub.refusal:
            self._send(*hub.refusal)
        elif path == "/api/models":
            self._search(hub, parse_qs(urlsplit(self.path).query))
        elif repo in hub.gated:
            self._send(403, {"X-Error-Code": "GatedRepo"})
        elif repo not in hub.repos:
            self._send(403)
        elif listing:
            self._listing(hub, hub.repos[repo])
        elif file[2] not in hub.revisions:
            self._send(404, {"X-Error-Code": "RevisionNotFound"})
        elif file[3] not in hub.repos[repo]:
            self._send(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self._file(hub, file[3], hub.repos[repo][file[3]])

    do_HEAD = do_GET

    def _fails(self, hub, kind):
        fault = hub.faults[kind].pop(0) if hub.faults.get(kind) else None
        if fault == "stall":
            hub.released.wait(60)
        elif isinstance(fault, int):
            self._send(fault)
        elif fault:
            self._send(200, body=fault)
        return fault

    def _search(self, hub, query):
        hub.searches.append(query)
        if self._fails(hub, "search"):
            return
        words, found = query.get("search", [""])[0].lower().split(), []
        for repo, files in hub.repos.items():
            facts = {"siblings": [{"rfilename": name} for name in files]} | hub.facts.get(repo, {})
            if all(word in repo.lower() for word in words):
                found.append({"id": repo} | {k: facts[k] for k in query["expand"] if k in facts})
        self._send(200, body=json.dumps(found[: int(query["limit"][0])]).encode())

    def _listing(self, hub, repo):
        if self._fails(hub, "tree"):
            return
        start = int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0])
        end = start + hub.page_size
        files = [{"type": "file", "path": name, "size": len(data)} for name, data in repo.items()]
        # As from a mirror, the link names another origin.
        origin = hub.url.replace("127.0.0.1", "localhost")
        link = {"Link": f'<{origin}{urlsplit(self.path).path}?cursor={end}>; rel="next"'}
        self._send(200, link if files[end:] else {}, json.dumps(files[start:end]).encode())

    def _file(self, hub, name, data):
        etag = hub.etag(data)
        headers = {"X-Repo-Commit": COMMIT, "X-Linked-Etag": etag, "X-Linked-Size": len(data)}
        if hub.redirect_to:
            self._send(302, headers | {"Location": hub.redirect_to + self.path})
            return
        fault = hub.faults[name].pop(0) if self.command == "GET" and hub.faults.get(name) else None
        if isinstance(fault, int):
            self._send(fault, hub.refusal_headers)
            return
        if fault == "corrupt":
            data = data[:-1] + bytes([data[-1] ^ 1])
        status = 200
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and not hub.ignores_ranges:
            status, data = 206, data[int(wanted[1]) : int(wanted[2] or len(data)) + 1]
        count = len(data) * 6 // 10 if fault in ("stall", "drop") else len(data)
        if self.command == "GET":
            hub.sent[name] = hub.sent.get(name, 0) + count
        self._send(status, headers | {"Content-Length": len(data)}, data[:count])
        if fault == "stall":
            hub.stalled.set()
            hub.released.wait(60)
            # Until this resets it, Wine spends a core on the unread data of a killed client.
            at_once = struct.pack("HH" if os.name == "nt" else "ii", 1, 0)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
