"""Serve a folder on loopback as /MANNER/NAME, and print the port. Arguments: folder, signature."""

import re
import sys
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

asked = Counter()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        _, manner, name = unquote(path).split("/", 2)
        file = Path(sys.argv[1], name)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = map(int, wanted.groups()) if wanted else (0, None)
        asked[path, start, end] += 1
        if manner == "mute":
            return None
        if not file.is_file():
            return self.send_error(404)
        if manner == "signed" and query != sys.argv[2]:
            return self.send_error(403)
        is_busy = manner == "busy" and asked[path, start, end] <= 2
        if is_busy or manner == "down" or (manner == "dying" and (end or 0) > 500_000):
            return self.send_error(503)
        body = content = file.read_bytes()
        if wanted and manner != "whole":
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
            self.wfile.write(body[:100_000] if manner == "cut" else body)
        return None

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
