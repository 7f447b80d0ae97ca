"""A stub of the storage server in which Gadgetron keeps noise scans: `python storage_stub.py PORT`."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

BLOBS = []


class StorageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        matches = [blob for tags, blob in BLOBS if self.parse_tags().items() <= tags.items()]
        self.send_body(*((200, matches[-1]) if matches else (200 if "healthcheck" in self.path else 404, b"")))

    def do_POST(self):
        blob = b""
        while size := int(self.rfile.readline(), 16):
            blob += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        BLOBS.append((self.parse_tags(), blob))
        self.send_body(201, json.dumps(self.parse_tags()).encode())

    def parse_tags(self):
        return dict(parse_qsl(urlsplit(self.path).query))

    def send_body(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(sys.argv[1])), StorageHandler).serve_forever()
