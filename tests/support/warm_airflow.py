"""An Airflow whose commands start at once, since each is forked from a process that has done the imports."""

import json
import os
import select
import socket
import subprocess
import sys
from contextlib import suppress

from tests.support.airflow import BIN, Airflow


class Forked:
    """What the tests need of a `subprocess.Popen`."""

    def __init__(self, address, request):
        self.args, self.returncode = request["argv"], None
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(address)
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        self.pid = self._number()

    def _number(self):
        with self._socket.makefile("rb", buffering=0) as stream:
            return int(stream.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._socket], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._number()
            self._socket.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)


class WarmAirflow(Airflow):
    _parent = _settings = None

    def spawn(self, args, env, stdout, stderr):
        settings = {name: value for name, value in env.items() if name.startswith("AIRFLOW__")}
        if settings != self._settings:  # Airflow acts on some as it is imported.
            self._start_parent(env)
            self._settings = settings
        request = {
            "argv": [str(it) for it in (BIN / "airflow", *args)],
            "env": env,
            "outputs": [stdout.name, stderr.name],
        }
        return Forked(self._address, request)

    def _start_parent(self, env):
        self.close()
        with socket.socket(socket.AF_UNIX) as listener:
            self._address = str(self.home / "warm.sock")
            listener.bind(self._address)
            listener.listen()
            argv = [sys.executable, "-P", "-m", "tests.support.warm_start", str(listener.fileno())]
            self._parent = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, pass_fds=[listener.fileno()])

    def close(self):
        """Commands that have begun go on."""
        if self._parent:
            self._parent.kill()
            self._parent.wait()
            os.unlink(self._address)
