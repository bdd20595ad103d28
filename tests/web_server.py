"""A web server for a folder, on the loopback address, with the faults of real ones as settings."""

import contextlib
import functools
import http.server
import io
import pickle
import re
import threading
import urllib.parse
import zlib
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

from padwise import _files


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def translate_path(self, path):
        """A proxy is sent the whole URL."""
        return super().translate_path(urllib.parse.urlsplit(path).path)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return io.BytesIO(body)

    def send_head(self):
        server, path = self.server, Path(self.translate_path(self.path))
        server.requests += 1
        server.targets.append(self.path)
        if refusal := server.refuse(self):
            status, headers, *body = refusal if isinstance(refusal, tuple) else (refusal, {})
            return self.reply(status, headers if body else {"Content-Length": 0, **headers}, *body)
        if not path.is_file():
            return super().send_head()
        size, headers = path.stat().st_size, server.validators(path)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (wanted and server.ranges):
            length = {"Content-Length": size} if server.lengths else {}
            return self.reply(200, headers | length, path.read_bytes())
        start = int(wanted[1])
        if start >= size:
            return self.reply(416, {"Content-Length": 0})
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(min(int(wanted[2]) + 1 - start, server.longest_range))
        server.sent += len(body)
        headers["Content-Length"] = len(body)
        headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        return self.reply(206, headers, body[: len(body) // 2] if server.drop() else body)

    def copyfile(self, source, target):
        self.server.send(source.read(), target)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    ranges = lengths = True
    requests = sent = 0
    longest_range = 2**40

    def refuse(self, request):
        """A status, perhaps with headers and a body, to answer with."""

    def validators(self, path):
        return {}

    def drop(self):
        return False

    def send(self, body, target):
        target.write(body)

    def handle_error(self, request, address):
        """Clients hang up on replies that they do not need."""


def etag(path):
    return {"ETag": f'"{zlib.crc32(path.read_bytes())}"'}


@contextlib.contextmanager
def serving(folder):
    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.url, server.targets = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def in_worker(value):
    """Returns `value` as another process of `multiprocessing` would get it."""
    return pickle.loads(ForkingPickler.dumps(value))


def rows_at(url, columns=None, retries=0, **options):
    return [
        row
        for file in _files.find([url], retries=retries, **options)
        for part in in_worker(_files.parts(file, columns))
        for batch in _files.read_part(part, columns)
        for row in batch.to_pylist()
    ]
