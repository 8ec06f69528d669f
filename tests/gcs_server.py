"""An in-memory server on loopback for the GCS JSON API, with fault injection.

It implements what gcsfs, TensorStore and ArrayRecord use: listings, ranged downloads, the three
upload types, copies, deletions and generation preconditions.
"""

import dataclasses
import http.server
import itertools
import json
import math
import re
import sys
import threading
from typing import NamedTuple
from urllib import parse

BUCKET = "bucket"
DISCONNECT = "disconnect"  # Closes the connection without a response.
TRUNCATE = "truncate"  # Handles the request, and closes the connection within the response body.
_ROUTE = re.compile(r"(?:/download|/upload)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?(?:/(.+))?")
_PAGE_SIZE = 10  # Small, so that clients must follow page tokens.


class StoredObject(NamedTuple):
    content: bytes
    generation: int


class Response(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


@dataclasses.dataclass
class Fault:
    """Answers up to `limit` requests with `failure`: an HTTP status, DISCONNECT or TRUNCATE.

    `pattern` is searched in "METHOD NAME". NAME is the object's name or the listing's prefix.
    """

    failure: int | str
    pattern: str
    limit: float
    hit_count: int = 0


class GcsServer(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects, self.faults, self.uploads = {}, [], {}
        self.foreign_requests = []  # Those for anything but BUCKET, such as instance metadata.
        self.lock = threading.RLock()
        self._generations = itertools.count(1)

    def get_environment(self):
        """Returns the variables that direct every client to this server, without credentials."""
        url = f"http://{self.address}"
        return {
            # gcsfs and google-cloud-storage. gcsfs's extension looks up the bucket type over gRPC.
            "STORAGE_EMULATOR_HOST": url,
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            # google-auth fails on a missing file, so Orbax does not create its gRPC client.
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent/credentials.json",
            # TensorStore. With a fixed token it does not probe the metadata server.
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
            # ArrayRecord, which sends no credentials to an emulator.
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": url,
            "NO_GCE_CHECK": "true",
            **{f"GCE_METADATA_{suffix}": self.address for suffix in ("HOST", "ROOT", "IP")},
            **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
        }

    def inject_fault(self, failure, pattern="", limit=math.inf):
        self.faults.append(fault := Fault(failure, pattern, limit))
        return fault

    def put_object(self, name, content):
        with self.lock:
            self.objects[name] = StoredObject(content, next(self._generations))

    def get_objects(self, prefix):
        with self.lock:
            return {name: value for name, value in self.objects.items() if name.startswith(prefix)}

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Tests kill their clients.
            super().handle_error(request, client_address)


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_request(self):
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:
            raise ConnectionResetError
        with self.server.lock:
            response, failure = self._route_request()
        self.close_connection = failure in (DISCONNECT, TRUNCATE)
        if failure == DISCONNECT:
            return
        self.send_response(response.status)
        for name, value in (*response.headers, ("Content-Length", len(response.body))):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(response.body[: len(response.body) // 2 if failure == TRUNCATE else None])

    do_GET = do_POST = do_PUT = do_DELETE = handle_request  # noqa: N815

    def _route_request(self):
        url = parse.urlsplit(self.path)
        self.query = dict(parse.parse_qsl(url.query))
        route = _ROUTE.fullmatch(url.path)
        if not route or route[1] != BUCKET:
            self.server.foreign_requests.append(self.path)
            return _make_error(404), None
        name = parse.unquote(route[3] or "") or self.query.get("name", self.query.get("prefix", ""))
        if self.query.get("uploadType") == "multipart":
            name, self.body = self._parse_multipart()

        failure = self._take_failure(f"{self.command} {name}")
        if failure not in (None, TRUNCATE):
            return (None if failure == DISCONNECT else _make_error(failure)), failure
        if not route[2]:
            return _make_json({"kind": "storage#bucket", "name": BUCKET}), failure
        if "uploadType" in self.query:
            return self._upload_object(name), failure
        if not route[3]:
            return self._list_objects(name), failure
        return self._access_object(name, route[4]), failure

    def _take_failure(self, request):
        for fault in self.server.faults:
            if fault.hit_count < fault.limit and re.search(fault.pattern, request):
                fault.hit_count += 1
                return fault.failure
        return None

    def _parse_multipart(self):
        boundary = f"--{self.headers.get_boundary()}".encode()
        metadata, content = (part.split(b"\n\n", 1)[1] for part in self.body.split(boundary)[1:3])
        return json.loads(metadata)["name"], content.removesuffix(b"\n")

    def _check_preconditions(self, name):
        generation = str(self.server.objects.get(name, StoredObject(b"", 0)).generation)
        if self.query.get("ifGenerationMatch", generation) != generation:
            return _make_error(412)
        return Response(304) if self.query.get("ifGenerationNotMatch") == generation else None

    def _upload_object(self, name):
        content, uploads = self.body, self.server.uploads
        if self.query["uploadType"] == "resumable":
            if "upload_id" not in self.query:
                uploads[upload_id := str(len(uploads))] = b""
                location = f"http://{self.server.address}{self.path}&upload_id={upload_id}"
                return Response(200, headers=(("Location", location),))
            if self.command == "DELETE":
                return Response(499)
            upload_id = self.query["upload_id"]
            offset, size = re.match(r"bytes (\d*).*/(.+)", self.headers["Content-Range"]).groups()
            content = uploads[upload_id][: int(offset) if offset else None] + content
            uploads[upload_id] = content
            if size != str(len(content)):
                return Response(308, headers=(("Range", f"bytes=0-{len(content) - 1}"),))
        if rejection := self._check_preconditions(name):
            return rejection
        self.server.put_object(name, content)
        return _make_json(self._get_metadata(name))

    def _list_objects(self, prefix):
        entries = {}  # Maps an object's name or a common prefix to whether it is a prefix.
        for name in self.server.get_objects(prefix):
            if (
                self.query.get("startOffset", "")
                <= name
                < self.query.get("endOffset", "\U0010ffff")
            ):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                is_prefix = bool(slash and self.query.get("delimiter"))
                entries[prefix + head + slash if is_prefix else name] = is_prefix
        names = sorted(name for name in entries if name >= self.query.get("pageToken", ""))
        count = min(int(self.query.get("maxResults", _PAGE_SIZE)), _PAGE_SIZE)
        page = {
            "kind": "storage#objects",
            "items": [self._get_metadata(name) for name in names[:count] if not entries[name]],
            "prefixes": [name for name in names[:count] if entries[name]],
        }
        return _make_json(page | ({"nextPageToken": names[count]} if names[count:] else {}))

    def _access_object(self, name, action):
        stored = self.server.objects.get(name)
        if not stored or int(self.query.get("generation", stored.generation)) != stored.generation:
            return _make_error(404)
        if rejection := self._check_preconditions(name):
            return rejection
        if self.command == "DELETE":
            del self.server.objects[name]
            return Response(204)
        if action:
            destination = parse.unquote(action.removeprefix(f"rewriteTo/b/{BUCKET}/o/"))
            self.server.put_object(destination, stored.content)
            return _make_json({"done": True, "resource": self._get_metadata(destination)})
        if self.query.get("alt") == "media":
            return self._download_object(stored)
        return _make_json(self._get_metadata(name))

    def _download_object(self, stored):
        size = len(stored.content)
        headers = (
            ("x-goog-generation", stored.generation),
            ("x-goog-stored-content-length", size),
        )
        if "Range" not in self.headers:
            return Response(200, stored.content, headers)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(size - int(last), 0)
        end = min(int(last) + 1, size) if first and last else size
        if start >= size:
            return _make_error(416)
        content_range = ("Content-Range", f"bytes {start}-{end - 1}/{size}")
        return Response(206, stored.content[start:end], (*headers, content_range))

    def _get_metadata(self, name):
        content, generation = self.server.objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "metageneration": "1",
            "updated": "2020-01-01T00:00:00.000Z",
        }


def _make_json(content, status=200):
    return Response(status, json.dumps(content).encode(), (("Content-Type", "application/json"),))


def _make_error(status):
    message = "Range not satisfiable" if status == 416 else http.HTTPStatus(status).phrase
    return _make_json({"error": {"code": status, "message": message}}, status)
