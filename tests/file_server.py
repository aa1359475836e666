"""A folder served on loopback: over HTTP, with faults if a test wants them, or as S3."""

import io
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit


class Plain(SimpleHTTPRequestHandler):
    """What `python -m http.server` runs. It can only send a file whole.

    `fault(request)` may return a status to answer with, or "drop" to send half of the body. The
    size of each body is added to the list `sent`.
    """

    def __init__(self, *args, fault, sent, **options):
        self.fault, self.sent = fault, sent
        super().__init__(*args, **options)

    def log_message(self, *args):
        pass

    def send_head(self):
        self.trouble = self.fault(self)
        return self.send_error(self.trouble) if isinstance(self.trouble, int) else self.answer()

    def answer(self):
        return super().send_head()

    def copyfile(self, source, target):
        body = source.read()
        self.sent.append(len(body))
        target.write(body[: len(body) // 2] if self.trouble else body)

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return io.BytesIO(body)


class Ranged(Plain):
    def answer(self):
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return super().answer()
        whole, first = Path(self.translate_path(self.path)).read_bytes(), int(span[1])
        part = whole[first : int(span[2]) + 1]
        where = f"bytes {first}-{first + len(part) - 1}/{len(whole)}"
        return self.reply(206, part, **{"Content-Range": where})


class S3(Ranged):
    """Each folder is a bucket. It answers HeadObject, GetObject and ListObjectsV2."""

    def answer(self):
        path, query = Path(self.translate_path(self.path)), parse_qs(urlsplit(self.path).query)
        if "list-type" not in query:
            return super().answer() if path.is_file() else self.reply(404, b"")
        prefix, entries = query.get("prefix", [""])[0], {}
        for file in filter(Path.is_file, sorted(path.rglob("*"))):
            if (key := file.relative_to(path).as_posix()).startswith(prefix):
                name, slash, _ = key[len(prefix) :].partition("/")
                entries[
                    f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
                    if slash and "delimiter" in query
                    else f"<Contents><Key>{key}</Key><Size>{file.stat().st_size}</Size></Contents>"
                ] = None
        listing = f"<KeyCount>{len(entries)}</KeyCount>{''.join(entries)}"
        return self.reply(200, f"<ListBucketResult>{listing}</ListBucketResult>".encode())


@contextmanager
def served(folder, handler=Ranged, fault=lambda request: None, sent=None):
    answer = partial(handler, directory=folder, fault=fault, sent=[] if sent is None else sent)
    with ThreadingHTTPServer(("127.0.0.1", 0), answer) as server:
        server.handle_error = lambda *_: None  # a client may hang up once it has what it needs
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
