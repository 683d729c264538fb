"""A package index on 127.0.0.1, in the HTML or the JSON form, which counts what it sends and can misbehave."""

import base64
import hashlib
import html
import json
import re
import threading
import time
import zipfile
from collections import Counter, defaultdict
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name

JSON = "application/vnd.pypi.simple.v1+json"


@cache
def _sha256(path, _changed):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _metadata(path):
    with zipfile.ZipFile(path) as wheel:
        return wheel.read(next(name for name in wheel.namelist() if re.fullmatch(r"[^/]+-info/METADATA", name)))


class Index(ThreadingHTTPServer):
    """Serves the files of a folder. `faults` has, by file or project, what to do instead for the next requests:
    a status, `cut`, `hang`, `corrupt`, `redirect` or an address to redirect to."""

    daemon_threads = True

    def __init__(self, folder, form="html", *, ranges=True, metadata=False, hashes=True, login=None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.form, self.login = Path(folder), form, login
        self.ranges, self.metadata, self.hashes = ranges, metadata, hashes
        self.yanked, self.pythons, self.faults = set(), {}, defaultdict(list)
        self.uploads = {}
        self.sent, self.requests = Counter(), []
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.root = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/simple"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def sent_of_wheels(self):
        return {name: count for name, count in self.sent.items() if name.endswith(".whl")}

    def page(self, project):
        files = [
            {
                "filename": path.name,
                "url": f"../../files/{quote(path.name)}",
                "hashes": {"sha256": _sha256(path, path.stat().st_mtime_ns)} if self.hashes else {},
                "yanked": path.name in self.yanked,
                "requires-python": self.pythons.get(path.name),
                "upload-time": self.uploads.get(path.name, "2024-01-01T00:00:00Z"),
                "core-metadata": self.metadata and path.suffix == ".whl",
            }
            for path in sorted(self.folder.iterdir())
            if canonicalize_name(path.name.partition("-")[0]) == project
        ]
        if self.form == "json":
            return files and json.dumps({"meta": {"api-version": "1.0"}, "name": project, "files": files})
        return "".join(
            f'<a href="{file["url"]}{"".join(f"#{name}={digest}" for name, digest in file["hashes"].items())}"'
            + " data-yanked" * file["yanked"]
            + ' data-core-metadata="true"' * file["core-metadata"]
            + (f' data-requires-python="{html.escape(python)}"' if (python := file["requires-python"]) else "")
            + f">{file['filename']}</a>\n"
            for file in files
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def start(self, status, size=0, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": size, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def send(self, name, data):
        # Counted first, so that a client that has its answer never sees a count without it.
        self.server.sent[name] += len(data)
        self.wfile.write(data)

    def do_GET(self):
        index, path = self.server, unquote(urlsplit(self.path).path)
        name = path.rstrip("/").rpartition("/")[2]
        index.requests.append((self.path, dict(self.headers)))
        fault = index.faults[name].pop(0) if index.faults[name] else None
        if index.login and self.headers["Authorization"] != f"Basic {base64.b64encode(index.login.encode()).decode()}":
            return self.start(401, WWW_Authenticate='Basic realm="index"')
        if isinstance(fault, int):
            return self.start(fault, **({"Retry_After": 1} if fault == 429 else {}))
        if fault == "hang":
            self.close_connection = True
            return time.sleep(3)
        if fault == "redirect" or str(fault).startswith("http"):
            return self.start(302, Location=f"/moved{self.path}" if fault == "redirect" else fault)
        file = index.folder / name.removesuffix(".metadata")
        if "/simple/" in path and (page := index.page(name)):
            self.start(200, len(page), Content_Type=JSON if index.form == "json" else "text/html")
            return self.send(name, page.encode())
        if "/files/" not in path or not file.is_file():
            return self.start(404)
        if name.endswith(".metadata"):
            self.start(200, len(data := _metadata(file)))
            return self.send(name, data)
        return self.send_file(file, fault)

    def send_file(self, file, fault):
        start, end = 0, (size := file.stat().st_size)
        if self.server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            start, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
            self.start(206, end - start, Content_Range=f"bytes {start}-{end - 1}/{size}")
        else:
            self.start(200, size)
        if fault == "cut":
            end, self.close_connection = start + (end - start) // 2, True
        with file.open("rb") as source:
            source.seek(start)
            while data := source.read(min(1 << 20, end - source.tell())):
                self.send(file.name, data[:-1] + bytes([data[-1] ^ 1]) if fault == "corrupt" else data)
