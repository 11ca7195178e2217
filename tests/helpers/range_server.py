"""An HTTP server on the loopback address that supports range requests, and can simulate faults.

Run it as `python range_server.py FOLDER SIGNATURE`. It prints its port, and serves each file as
`/MODE/NAME`. These modes are special, and any other serves the file normally:

- `signed`: 403 unless the query is SIGNATURE.
- `whole`: ignores the Range header.
- `busy`: 503 for the first two attempts at each request.
- `down`: 503 for every request.
- `dying`: 503 for ranges that end past the first 500 kB.
- `expiring`: 403 for such a range, and for every request after it.
- `cut`: sends only the first 100 kB of a response.
- `mute`: closes the connection without a response.
"""

import re
import sys
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

BUSY_ATTEMPTS = 2
DYING_AFTER_BYTES = 500_000
CUT_AFTER_BYTES = 100_000

attempts = Counter()
expired = set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        _, mode, name = unquote(path).split("/", 2)
        file = Path(sys.argv[1], name)
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = map(int, byte_range.groups()) if byte_range else (0, None)
        attempts[path, start, end] += 1
        if mode == "mute":
            return None
        if not file.is_file():
            return self.send_error(404)
        if mode == "signed" and query != sys.argv[2]:
            return self.send_error(403)
        is_busy = mode == "busy" and attempts[path, start, end] <= BUSY_ATTEMPTS
        is_late = end is not None and end > DYING_AFTER_BYTES
        if mode == "expiring" and (is_late or path in expired):
            expired.add(path)
            return self.send_error(403)
        has_died = mode == "dying" and is_late
        if is_busy or has_died or mode == "down":
            return self.send_error(503)
        body = content = file.read_bytes()
        if byte_range and mode != "whole":
            body = content[start : end + 1]
            self.send_response(206)
            self.send_header(
                "Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}"
            )
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):  # GDAL hangs up once it knows the size
            self.wfile.write(body[:CUT_AFTER_BYTES] if mode == "cut" else body)
        return None

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
