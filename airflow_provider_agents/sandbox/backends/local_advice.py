"""Why bubblewrap could not start, and the ways out, from what it printed and from the kernel's settings."""

from __future__ import annotations

from pathlib import Path

SETTINGS = Path("/proc/sys")

_ELSEWHERE = "Or use the Docker, Kubernetes or Modal backend, which need no user namespaces."
_NO_NAMESPACE = ("No permissions to creat", "Creating new namespace failed")
_DENIED_INSIDE = ("RTM_NEWADDR", "setting up uid map")
_CONFINED = ("Failed to make / slave", "Failed to mount tmpfs", "Can't mount proc", "cannot open /proc/sys")


def advice(printed: str) -> str:
    if "is not on PATH" in printed:
        return f"It needs Linux with bubblewrap 0.8 or later: apt-get install bubblewrap. {_ELSEWHERE}"
    if "Unknown option" in printed:
        return f"This bubblewrap is older than 0.8, as that of Ubuntu 22.04 is. Install a newer one. {_ELSEWHERE}"
    if "Can't find source path" in printed:
        return "Every path in mounts must exist on the worker."
    if not any(text in printed for text in (*_NO_NAMESPACE, *_DENIED_INSIDE, *_CONFINED)):
        return f"It needs Linux with bubblewrap 0.8 or later, and user namespaces allowed. {_ELSEWHERE}"
    return f"{_about_namespaces(printed)} {_ELSEWHERE}"


def _about_namespaces(printed: str) -> str:
    if (
        any(text in printed for text in _DENIED_INSIDE)
        and _setting("kernel/apparmor_restrict_unprivileged_userns") == "1"
    ):
        return (
            "AppArmor restricts user namespaces here, as it does on Ubuntu 24.04. As root, allow them to bwrap alone: "
            "echo 'abi <abi/4.0>, profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' "
            ">/etc/apparmor.d/bwrap && apparmor_parser -r /etc/apparmor.d/bwrap. To allow them to every program: "
            "sysctl -w kernel.apparmor_restrict_unprivileged_userns=0."
        )
    if "ENOSPC" in printed:
        return "The kernel allows no more user namespaces. As root: sysctl -w user.max_user_namespaces=10000."
    if _setting("kernel/unprivileged_userns_clone") == "0":
        return "The kernel allows user namespaces only to root. As root: sysctl -w kernel.unprivileged_userns_clone=1."
    return (
        "The worker may not make user namespaces or mount in them, which is usual in a container and on managed "
        "Airflow. A container of your own can allow it, at the cost of its own isolation: with Docker, pass "
        "--security-opt for each of seccomp=unconfined, apparmor=unconfined and systempaths=unconfined."
    )


def _setting(name: str) -> str | None:
    try:
        return (SETTINGS / name).read_text().strip()
    except OSError:
        return None
