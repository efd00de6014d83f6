"""Fixtures for the cluster of `scripts/with-kubernetes`, and a small enforcer of its NetworkPolicies."""

import json
import os
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest
from airflow.providers.agents import KubernetesSandboxBackend


@dataclass
class Namespace:
    """A namespace that enforces the "restricted" Pod Security level, seen through kubectl."""

    name: str
    image: str

    def kubectl(self, *args, given=None):
        done = subprocess.run(["kubectl", "-n", self.name, *args], input=given, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout

    def add(self, version, kind, name, **fields):
        document = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("create", "-f", "-", given=json.dumps(document))

    def items(self, kinds):
        return json.loads(self.kubectl("get", kinds, "-o", "json"))["items"]

    def backend(self, **arguments):
        return KubernetesSandboxBackend(**{"image": self.image, "namespace": self.name, **arguments})

    @contextmanager
    def enforcing(self, delay=0):
        """Cut a pod off from listeners while a policy denies it all egress and none allows any. Its node stays open.

        Two isolated ports of a bridge cannot reach each other. All this is inside the cluster's own network.
        """

        def enforce():
            objects = self.items("pods,networkpolicies")
            policies = [one["spec"] for one in objects if "Egress" in one["spec"].get("policyTypes", ())]
            time.sleep(delay if policies else 0)
            for pod in (one["metadata"] for one in objects if one.get("status", {}).get("phase") == "Running"):
                own = [policy for policy in policies if _selects(policy["podSelector"], pod["labels"])]
                is_cut_off = "ownerReferences" in pod or (own and not any(policy.get("egress") for policy in own))
                if pod["uid"] not in ports:
                    index = self.kubectl("exec", pod["name"], "--", "cat", "/sys/class/net/eth0/iflink")
                    ports[pod["uid"]] = socket.if_indextoname(int(index))
                change = f"bridge link set dev {ports[pod['uid']]} isolated {'on' if is_cut_off else 'off'}"
                subprocess.run(change.split(), capture_output=True)

        def loop():
            while not stopped.wait(0.3):
                with suppress(AssertionError, OSError):  # A pod may end at any moment.
                    enforce()

        ports, stopped = {}, threading.Event()
        (thread := threading.Thread(target=loop)).start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()


def _selects(selector, labels):
    """Of the operators, the tests use only DoesNotExist."""
    absent = {rule["key"] for rule in selector.get("matchExpressions", ())}
    return selector.get("matchLabels", {}).items() <= labels.items() and not absent & labels.keys()


@contextmanager
def new_namespace():
    image = os.environ.get("AGENTS_TEST_KUBERNETES") or pytest.skip("Needs a cluster. Run: make kubernetes")
    made = Namespace(f"test-{uuid.uuid4().hex[:8]}", image)
    metadata = {"name": made.name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    made.add("v1", "Namespace", made.name, metadata=metadata)
    made.kubectl("wait", "--for=create", "serviceaccount/default")
    yield made
    made.kubectl("delete", "pods", "--all", "--wait=false")
