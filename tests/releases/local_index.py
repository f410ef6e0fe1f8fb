"""A package index on loopback that serves tiny wheels, with dates and yanks."""

import hashlib
import io
import json
import threading
import zipfile
from base64 import b64encode
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


def wheel(name, version, source, requires, tag):
    project, name = name, name.replace("-", "_")
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {project}", f"Version: {version}"]
    members = {
        f"{name}/__init__.py": f"__version__ = {version!r}\n{source}\n",
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {each}" for each in requires)]) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*members, f"{info}/RECORD"])
    if source is None:  # it resolves, but no installer accepts it
        del members[f"{info}/WHEEL"]
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path, text in members.items():
            archive.writestr(path, text)
    return data.getvalue()


class LocalIndex:
    """PyTorch's indexes answer in HTML with `data-upload-time`, and with 403 for what is `missing`."""

    def __init__(self, html=False, missing=404, path="simple", password=None):
        self.pages, self.files, self.html = defaultdict(list), {}, html
        self.hiccups = 0  # how many of the next requests get a 503
        index = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body, kind = index.answer(unquote(self.path.strip("/").rpartition("/")[2]))
                status = 200 if body else missing
                if (
                    password
                    and self.headers["Authorization"] != "Basic " + b64encode(f"me:{password}".encode()).decode()
                ):
                    status, body = 401, b""
                elif index.hiccups:
                    status, body, index.hiccups = 503, b"", index.hiccups - 1
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.send_header("Cache-Control", "no-cache")
                self.end_headers()
                self.wfile.write(body * (self.command == "GET"))

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/{path}/"
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def answer(self, name):
        if name not in self.pages:
            return self.files.get(name, b""), "application/octet-stream"
        if self.html:
            links = [
                (f["url"], f' data-upload-time="{f["upload-time"]}"' if f["upload-time"] else "")
                for f in self.pages[name]
            ]
            return "".join(f'<a href="{url}"{time}>{url[7:]}</a>' for url, time in links).encode(), "text/html"
        page = {"meta": {"api-version": "1.1"}, "name": name, "versions": [], "files": self.pages[name]}
        return json.dumps(page).encode(), "application/vnd.pypi.simple.v1+json"

    def add(self, name, version, source="", *, date="2024-01-01", requires=(), tag="py3-none-any", yanked=False):
        filename = f"{name.replace('-', '_')}-{version}-{tag}.whl"
        data = self.files[filename] = wheel(name, version, source, requires, tag)
        self.pages[name].append(
            {
                "filename": filename,
                "url": f"/files/{filename}",
                "hashes": {"sha256": hashlib.sha256(data).hexdigest()},
                "size": len(data),
                "upload-time": date and f"{date}T00:00:00Z",
                "yanked": yanked,
            }
        )

    def stop(self):
        self.server.shutdown()
        self.server.server_close()
