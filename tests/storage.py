"""A stand-in on loopback for buckets and web servers."""

import json
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest


class Storage(SimpleHTTPRequestHandler):
    """A web server with ranges, and enough of the anonymous S3 and Cloud Storage interfaces. Every 40th read fails."""

    def do_GET(self):
        address, server = urlsplit(self.path), self.server
        query = {key: value[0] for key, value in parse_qs(address.query).items()}
        is_gcs = "/storage/v1/b/" in address.path
        path = server.root / unquote(re.sub(r"^(/download)?/storage/v1/b/(\w+)/o", r"/\2", address.path)).strip("/")
        if "list-type" in query or (is_gcs and path.is_dir() and address.path.endswith("/o")):
            return self.list_bucket(path, query.get("prefix", ""), is_gcs)
        if not path.is_file():
            return (
                super().do_GET() if path.is_dir() and not is_gcs and self.command == "GET" else self.reply(404, b"{}")
            )
        if is_gcs and query.get("alt") != "media":
            return self.reply(200, json.dumps(self.describe(path)).encode())
        content, span = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span:
            server.reads += 1
            if server.reads % 40 == 1:
                return self.reply(503, b"{}")
            content = content[int(span[1]) : int(span[2]) + 1]
        server.sent += len(content) * (self.command == "GET")
        return self.reply(206 if span else 200, content)

    do_HEAD = do_GET

    def translate_path(self, path):
        return f"{self.server.root}{unquote(path)}"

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

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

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
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()
