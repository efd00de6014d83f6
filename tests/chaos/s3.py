"""moto's S3 server, on the port that the argument gives. For some seconds after the file `full` is touched, it is."""

import os
import sys
import time
from pathlib import Path

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple

FULL = Path(os.environ["CHAOS_FOLDER"], "full")
moto = DomainDispatcherApplication(create_backend_app)


def application(environ, start_response):
    if environ["REQUEST_METHOD"] == "PUT" and FULL.exists() and time.time() - FULL.stat().st_mtime < 4:
        start_response("507 Insufficient Storage", [("Content-Type", "application/xml")])
        return [b"<Error><Code>XMinioStorageFull</Code><Message>The storage is full.</Message></Error>"]
    return moto(environ, start_response)


run_simple("127.0.0.1", int(sys.argv[1]), application, threaded=True)
