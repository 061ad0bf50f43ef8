"""An S3 server with one bucket, which notes its requests and fails those that a test names.

As a script it serves until it is killed: `bucket.py HOST PORT LOG`.
"""

import io
import json
import logging
import sys
import threading
import time
from typing import NamedTuple

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.test import Client
from werkzeug.wsgi import get_input_stream

NAME = "bucket"
_STATUS = {"refused": ("403 Forbidden", "AccessDenied"), "failing": ("500 Internal Server Error", "InternalError")}


def environment(endpoint):
    """With dummy credentials, and nothing for the SDK to look for elsewhere."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }


class Request(NamedTuple):
    client: str
    method: str
    key: str


class Bucket:
    def __init__(self, host="127.0.0.1", port=0, note=None):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self.requests = []
        self.fault = None  # from a request, "refused", "failing", "silent", "cut short" or None
        self._note = note or self.requests.append
        self._store = create_backend_app("s3")
        self._turn = threading.Lock()
        self._direct = Client(self._store)
        self._direct.put(f"/{NAME}")
        self.server = make_server(host, port, self._answer, threaded=True)
        self.endpoint = f"http://{host}:{self.server.port}"

    def _answer(self, environ, start_response):
        request = Request(environ["REMOTE_ADDR"], environ["REQUEST_METHOD"], environ["PATH_INFO"][len(NAME) + 2 :])
        self._note(request)
        environ["wsgi.input"] = io.BytesIO(get_input_stream(environ).read())
        fault = self.fault and self.fault(request)
        if fault == "silent":
            time.sleep(4)
        if fault in _STATUS:
            status, code = _STATUS[fault]
            start_response(status, [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        with self._turn:
            body = b"".join(self._store(environ, start_response))
        return [body[: len(body) // 2] if fault == "cut short" else body]


if __name__ == "__main__":
    with open(sys.argv[3], "w", buffering=1) as log:
        bucket = Bucket(sys.argv[1], int(sys.argv[2]), lambda request: log.write(json.dumps(request) + "\n"))
        print("ready", flush=True)
        bucket.server.serve_forever()
