"""What the stand-ins for Modal and sbx run commands in: namespaces that last, with a /workspace of their own."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

SYSTEM = [arg for path in ("/usr", "/bin", "/lib", "/lib64", "/etc") for arg in ("--ro-bind-try", path, path)]
ENV = {"PATH": "/usr/bin:/bin", "HOME": "/workspace"}


def boot(folder):
    """Start a machine that ends by itself after ten minutes, and note its first process in `folder`."""
    (folder / "files").mkdir(parents=True)
    with (folder / "info").open("w") as info:
        isolation = ["--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--info-fd", str(info.fileno())]
        mounts = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--bind", folder / "files", "/workspace"]
        argv = [shutil.which("bwrap"), *isolation, *SYSTEM, *mounts, "sh", "-c", "echo up; exec sleep 600"]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(argv, env=ENV, pass_fds=[info.fileno()], start_new_session=True, **quiet)
    with process.stdout:
        assert process.stdout.readline() == b"up\n"


def entering(folder, workdir, argv):
    target = ["--target", str(_pid(folder)), "--user", "--preserve-credentials", "--mount", "--pid", "--net", "--root"]
    return [shutil.which("nsenter"), *target, "setsid", "--wait", "env", f"--chdir={workdir}", *argv]


def halt(folder):
    pid = _pid(folder)
    folder.rename(folder.with_name(f".{folder.name}-{time.monotonic_ns()}"))
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _pid(folder):
    return json.loads(Path(folder, "info").read_text())["child-pid"]
