"""A stand-in on loopback for buckets and web servers."""

import contextlib
import json
import re
import threading
from html import escape
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

DENIAL = "The billing account for the owning project is closed"


class Storage(SimpleHTTPRequestHandler):
    """A web server with ranges, and enough of the anonymous S3 and Cloud Storage interfaces. Every 40th read fails."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        address, server = urlsplit(self.path), self.server
        server.requests.append(self.path)  # whole addresses, if it was asked as a proxy
        query = {key: value[0] for key, value in parse_qs(address.query).items()}
        is_gcs = "/storage/v1/b/" in address.path
        path = server.root / unquote(re.sub(r"^(/download)?/storage/v1/b/(\w+)/o", r"/\2", address.path)).strip("/")
        if not server.allows(self.command, address):
            return self.deny(is_gcs, address.query)
        if "list-type" in query or (is_gcs and path.is_dir() and address.path.endswith("/o")):
            return self.list_bucket(path, query.get("prefix", ""), is_gcs)
        if not path.is_file():
            return (
                super().do_GET() if path.is_dir() and not is_gcs and self.command == "GET" else self.reply(404, b"{}")
            )
        if is_gcs and query.get("alt") != "media":
            return self.reply(200, json.dumps(self.describe(path)).encode())
        size = path.stat().st_size
        start, stop = 0, size
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'} if server.has_tags else {}
        if self.headers.get("If-None-Match", "") == headers.get("ETag"):
            return self.reply(304, b"", headers)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "") if server.has_ranges else "")
        if span:
            server.reads += 1
            if server.is_flaky and server.reads % 40 == 1:
                return self.reply(503, b"{}")
            start, stop = int(span[1]), min(size, int(span[2] or size) + 1)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        if self.command == "HEAD":
            return self.reply(200, b"", headers | {"Content-Length": size})
        server.sent += stop - start
        server.served.append((path, start, stop))
        with path.open("rb") as file:
            file.seek(start)
            return self.reply(206 if span else 200, file.read(stop - start), headers)

    do_HEAD = do_GET

    def translate_path(self, path):
        return f"{self.server.root}{unquote(urlsplit(path).path)}"

    def deny(self, is_gcs, query):
        """Refuses as the services do. S3 repeats what it was sent."""
        if is_gcs:
            return self.reply(403, json.dumps({"error": {"code": 403, "message": DENIAL}}).encode())
        echo = f"<CanonicalRequest>{escape(query)}</CanonicalRequest>"
        return self.reply(403, f"<Error><Code>AccessDenied</Code><Message>{DENIAL}</Message>{echo}</Error>".encode())

    def describe(self, path):
        name = path.relative_to(self.server.root / "bucket").as_posix()
        return {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(path.stat().st_size)}

    def list_bucket(self, bucket, prefix, is_gcs):
        found = sorted(bucket.glob(f"{prefix}*"))
        files = [self.describe(path) for path in found if path.is_file()]
        folders = [f"{path.relative_to(bucket)}/" for path in found if path.is_dir()]
        if is_gcs:
            return self.reply(
                200, json.dumps({"kind": "storage#objects", "items": files, "prefixes": folders}).encode()
            )
        entries = [f"<Contents><Key>{file['name']}</Key><Size>{file['size']}</Size></Contents>" for file in files]
        entries += [f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>" for name in folders]
        listing = f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries)}</ListBucketResult>"
        return self.reply(200, listing.encode())

    def reply(self, status, content, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # a client may leave an answer unread
            super().handle()

    def log_message(self, *_):
        pass


@pytest.fixture
def storage(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server:
        server.root, server.reads, server.sent, server.address = (
            tmp_path,
            0,
            0,
            f"http://127.0.0.1:{server.server_port}",
        )
        server.requests = []
        server.served = []  # each answer's file, start and stop
        server.allows = lambda _method, _address: True
        server.is_flaky = server.has_ranges = True
        server.has_tags = False
        server.socket.listen(128)
        (tmp_path / "bucket").mkdir()
        server.settings = {
            "FSSPEC_GS_TOKEN": "anon",
            "STORAGE_EMULATOR_HOST": server.address,
            "NO_GCE_CHECK": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "AWS_EC2_METADATA_DISABLED": "true",
            "FSSPEC_S3_ANON": "true",
            "FSSPEC_S3_ENDPOINT_URL": server.address,
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
