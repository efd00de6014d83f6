"""The Kubernetes backend on a real cluster. `make kubernetes` starts one, and runs these."""

import asyncio
import copy
import hashlib
import json
import os
import random
import re
import signal
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import aiohttp
import pytest
from airflow.providers.agents import (
    AgentConfigError,
    KubernetesSandboxBackend,
    SandboxSpec,
    SandboxTerminalError,
    SandboxToolset,
)

from airflow_provider_agents import testing
from airflow_provider_agents.sandbox.backends import remote
from airflow_provider_agents.sandbox.backends.kubernetes import network
from airflow_provider_agents.sandbox.backends.kubernetes.cluster import Cluster, ClusterError
from airflow_provider_agents.sandbox.streams import Tail, sh
from airflow_provider_agents.testing import ScriptedModel, call, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import agent
from tests.support.airflow import ROOT, Airflow, until
from tests.support.backends import results, shell
from tests.support.kubernetes import new_namespace

pytestmark = pytest.mark.server

OPEN = SandboxSpec(block_network=False)
POLICY = "networking.k8s.io/v1", "NetworkPolicy"
KILLED = """
import os
from airflow.providers.agents import AgentOperator, KubernetesSandboxBackend, SandboxSpec, SandboxToolset
from airflow.sdk import DAG
from airflow_provider_agents.testing import ScriptedModel, call

ScriptedModel(call("list_directory"), lambda turn: os.kill(os.getpid(), 9)).serve("llm")
with DAG("killed"):
    pods = KubernetesSandboxBackend(image={image!r}, kubernetes_conn_id="cluster")
    toolset = SandboxToolset(pods, spec=SandboxSpec(block_network=False))
    AgentOperator(task_id="t", prompt="Go.", llm_conn_id="llm", toolsets=[toolset])
"""


@pytest.fixture
def namespace():
    with new_namespace() as made:
        yield made


class TestContract(testing.SandboxBackendSuite):
    @pytest.fixture(scope="class")
    @staticmethod
    def sandbox_backend():
        with new_namespace() as made:
            yield made.backend()

    @pytest.fixture
    def spec(self):
        return OPEN

    async def test_a_command_may_list_the_processes(self, backend):
        result = await backend.run("cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ; echo end", shell=True)
        assert (result.exit_code, result.stdout.endswith("end\n")) == (0, True)

    async def test_input_and_output_arrive_whole_though_the_command_replaces_its_shell(self, backend):
        async def chunks():
            yield data

        for size in [100_000] * 8 + [20 * 2**20]:
            data = random.Random(size).randbytes(size)
            assert await backend.stream(sh("exec cat >file"), Tail(), Tail(), stdin=chunks()) == 0
            assert hashlib.sha256(await backend.read_bytes("file")).digest() == hashlib.sha256(data).digest()


def test_with_the_manuals_role_a_pod_is_cut_off_bare_and_gone_afterwards(namespace, monkeypatch, wheels):
    def look(turn):
        seen.extend(pod for pod in namespace.items("pods") if "ownerReferences" not in pod["metadata"])
        return call("run_command", command="python3 -c 'import kit; print(kit.VERSION)'; ls /var/run/secrets; env")

    role = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)[1]
    namespace.kubectl(
        "create", "-f", "-", given=role.replace("sandboxes", namespace.name).replace("airflow\n", f"{namespace.name}\n")
    )
    use_account(namespace, "airflow-worker", monkeypatch)
    wheels.add("kit", "3.1")
    template = {"metadata": {"labels": {"team": "data"}}, "spec": {"nodeSelector": {"kubernetes.io/os": "linux"}}}
    backend = namespace.backend(namespace=None, kubernetes_conn_id="{{ 'cluster' }}", pod_template=template)
    seen, spec = [], SandboxSpec(memory_mb=300, cpus=0.5, packages=["kit"], env={"NOTE": "Größe\n'$x'"})
    with namespace.enforcing(delay=2):
        _, ran = results(call("list_directory"), look, backend=backend, spec=spec)
    assert (ran["stdout"].startswith("3.1\n"), "NOTE=Größe\n'$x'\n" in ran["stdout"]) == (True, True)
    assert "No such file" in ran["stderr"]
    (pod,) = seen
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "500m", "memory": "300Mi"}
    assert {"team": "data", "airflow.task_id": "work"}.items() <= pod["metadata"]["labels"].items()
    assert (pod["spec"]["enableServiceLinks"], "Größe" in json.dumps(pod, ensure_ascii=False)) == (False, False)
    assert namespace.items("pods") == []
    until(lambda: not namespace.items("networkpolicies"), "the cluster to remove the policies", 60)


def use_account(namespace, name, monkeypatch):
    """Point the connection `cluster` at the namespace, as a new service account."""
    namespace.kubectl("create", "serviceaccount", name)
    settings = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
    settings["users"][0]["user"] = {"token": namespace.kubectl("create", "token", name).strip()}
    extra = {"kube_config": json.dumps(settings), "namespace": namespace.name}
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps({"conn_type": "kubernetes", "extra": extra}))


def refusal(backend, spec=OPEN):
    with pytest.raises(SandboxTerminalError) as caught:
        asyncio.run(backend.create(spec, name="airflow-agent-test"))
    return str(caught.value)


def test_a_policy_that_nothing_enforces_is_found_out(namespace, monkeypatch):
    monkeypatch.setattr(network, "SETTLE_SECONDS", 4)
    assert re.search("does not enforce NetworkPolicy.*block_network=False", refusal(namespace.backend(), SandboxSpec()))
    assert namespace.items("pods") == []


def test_the_check_passes_in_a_namespace_that_denies_all_traffic_by_default(namespace):
    namespace.add(*POLICY, "deny", spec={"podSelector": {}, "policyTypes": ["Ingress", "Egress"]})
    others = {"matchExpressions": [{"key": "airflow.sandbox", "operator": "DoesNotExist"}]}
    namespace.add(*POLICY, "ingress", spec={"podSelector": {}, "policyTypes": ["Ingress"], "egress": [{}]})
    namespace.add(*POLICY, "others", spec={"podSelector": others, "policyTypes": ["Egress"], "egress": [{}]})
    with namespace.enforcing():
        assert shell("echo hi", backend=namespace.backend())["stdout"] == "hi\n"


def test_another_policy_that_lets_the_pod_out_is_refused(namespace):
    dns = {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"ports": [{"port": 53, "protocol": "UDP"}]}]}
    namespace.add(*POLICY, "dns", spec=dns)
    assert "NetworkPolicy 'dns' allows traffic" in refusal(namespace.backend(), SandboxSpec())


def test_a_pod_that_cannot_be_made_is_terminal_with_the_clusters_reason(namespace, monkeypatch):
    assert re.search("ErrImagePull|BackOff", refusal(namespace.backend(image="127.0.0.1:9/absent")))
    assert 'RuntimeClass "gvisor" not found' in refusal(namespace.backend(runtime_class="gvisor"))
    huge = SandboxSpec(block_network=False, memory_mb=10**8)
    assert re.search("cannot be scheduled.*Insufficient memory", refusal(namespace.backend(create_timeout=6), huge))
    use_account(namespace, "nobody", monkeypatch)
    stranger = namespace.backend(kubernetes_conn_id="cluster")
    assert re.search('nobody" cannot create resource "pods".*the Role', refusal(stranger))
    namespace.kubectl("create", "role", "pods", "--verb=create,list,delete", "--resource=pods")
    namespace.kubectl("create", "rolebinding", "pods", "--role=pods", f"--serviceaccount={namespace.name}:nobody")
    assert re.search("pods/exec.*the Role", refusal(stranger))
    assert namespace.items("pods") == []
    namespace.kubectl("create", "quota", "none", "--hard=pods=0")
    until(lambda: namespace.items("quota")[0].get("status"), "the quota")
    assert re.search("exceeded quota: none.*Raise", refusal(namespace.backend()))


def test_no_two_pods_have_one_name_up_to_the_last_hyphen(namespace, monkeypatch):
    async def create(cluster, kind, manifest):
        names.extend([manifest["metadata"]["name"]] * (kind == "pods"))
        return await usual(cluster, kind, manifest)

    names, usual = [], Cluster.create
    monkeypatch.setattr(Cluster, "create", create)
    with namespace.enforcing():
        for _ in range(2):
            shell("true", backend=namespace.backend())
    assert len({name.rpartition("-")[0] for name in names}) == 4


def test_a_new_node_that_refuses_a_pull_and_an_exec_is_waited_for(namespace, monkeypatch):
    async def pod(cluster, name):
        found = await usual_pod(cluster, name)
        if pulls:
            found["status"] = {"phase": "Pending", "containerStatuses": [{"state": {"waiting": pulls.pop(0)}}]}
        return found

    async def connect(session, *args, **options):
        if execs:
            raise aiohttp.WSServerHandshakeError(None, (), status=execs.pop())
        return await usual_connect(session, *args, **options)

    pulls = [
        {"reason": "ErrImagePull", "message": "pull QPS exceeded"},
        {"reason": "ImagePullBackOff", "message": 'Back-off pulling image "python:3.13-slim"'},
    ]
    execs, usual_pod, usual_connect = [500] * 3, Cluster.pod, aiohttp.ClientSession.ws_connect
    monkeypatch.setattr(remote, "_PROBE_SECONDS", 1)  # The node is away for longer than a kill is tried.
    monkeypatch.setattr(Cluster, "pod", pod)
    monkeypatch.setattr(aiohttp.ClientSession, "ws_connect", connect)
    assert (shell("echo hi", backend=namespace.backend(), spec=OPEN)["stdout"], pulls, execs) == ("hi\n", [], [])


def admitting(monkeypatch, admit):
    """Put a function between the client and the API server, where a platform's admission is."""

    async def request(cluster, verb, kind, **arguments):
        if (verb, kind) == ("create", "pods"):
            admit(arguments := copy.deepcopy(arguments))
        return await usual(cluster, verb, kind, **arguments)

    usual = Cluster._request
    monkeypatch.setattr(Cluster, "_request", request)


def test_where_the_cluster_picks_the_user_it_is_let_to(namespace, monkeypatch):
    def as_openshift(request):
        context = request["body"]["spec"]["securityContext"]
        if context.setdefault("runAsUser", 1000850000) != 1000850000:
            raise ClusterError(403, "unable to validate against any security context constraint: runAsUser")

    admitting(monkeypatch, as_openshift)
    assert shell("touch a ~/b && id -u", backend=namespace.backend(), spec=OPEN)["stdout"] == "1000850000\n"


@pytest.mark.parametrize(("own", "asked"), [({}, "10Gi"), ({"limits": {"ephemeral-storage": "2Gi"}}, None)])
def test_where_a_pod_gets_little_storage_it_asks_for_more(namespace, monkeypatch, own, asked):
    def as_autopilot(request):
        request["body"]["metadata"]["annotations"]["autopilot.gke.io/resource-adjustment"] = "{}"
        requests = request["body"]["spec"]["containers"][0]["resources"].pop("requests", {})
        made.extend([] if "dry_run" in request else [requests.get("ephemeral-storage")])

    made = []
    admitting(monkeypatch, as_autopilot)
    shell("true", backend=namespace.backend(pod_template={"spec": {"containers": [{"resources": own}]}}), spec=OPEN)
    assert made == [asked]


def test_a_pod_that_was_never_made_is_not_left_for_clean(namespace, monkeypatch):
    use_account(namespace, "nobody", monkeypatch)
    for conn_id in ("cluster", "misspelt"):
        toolset = SandboxToolset(namespace.backend(kubernetes_conn_id=conn_id))
        instance = Instance(agent(toolsets=[toolset]), ScriptedModel(call("list_directory")))
        with pytest.raises(SandboxTerminalError):
            instance.finish()
        assert "agents/sandboxes" not in instance.store.values


def test_clean_finds_a_killed_tasks_pod_through_a_stored_connection(namespace, tmp_path):
    (dags := tmp_path / "dags").mkdir()
    (dags / "killed.py").write_text(KILLED.format(image=namespace.image))
    (airflow := Airflow(tmp_path, dags)).run("db", "migrate")
    extra = {"kube_config_path": airflow.env.pop("KUBECONFIG"), "namespace": namespace.name}
    airflow.run("connections", "add", "cluster", "--conn-json", json.dumps({"conn_type": "kubernetes", "extra": extra}))
    assert airflow.run("dags", "test", "killed", check=False).returncode == -signal.SIGKILL
    assert ("Spared" in airflow.run("agents", "clean").stdout, len(namespace.items("pods"))) == (True, 1)
    with closing(sqlite3.connect(tmp_path / "airflow.db")) as database, database:
        database.execute("UPDATE task_instance SET state = 'failed'")  # As a scheduler would, in time.
    assert ("Removed sandbox" in airflow.run("agents", "clean").stdout, namespace.items("pods")) == (True, [])


def test_an_evicted_pod_is_never_replaced_by_an_empty_one(namespace):
    def evict(turn):
        (name,) = (pod["metadata"]["name"] for pod in namespace.items("pods"))
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
        namespace.kubectl("create", "--raw", path, "-f", "-", given=eviction)
        return call("run_command", command="sleep 30")

    with pytest.raises(SandboxTerminalError, match=r"is gone.*(Eviction|deleted)"):
        results(call("list_directory"), evict, backend=namespace.backend(), spec=OPEN)


def test_a_pod_ends_at_its_lifetime_whatever_a_command_does(namespace):
    with pytest.raises(SandboxTerminalError, match="is gone"):
        shell(
            "kill -STOP -1; sleep 100", backend=namespace.backend(lifetime=15), spec=OPEN, default_command_timeout=200
        )


def test_a_checkpointed_run_loses_its_pod_and_then_its_worker(namespace, storage, tmp_path):
    def lose_the_pod(turn):
        namespace.kubectl("delete", "pods", "--all")
        return call("run_command", command="echo 2 >>log")

    first = call("run_command", command="echo 1 >log; mkdir -m 700 'a b'; seq 300000 >'a b/é'")
    model = ScriptedModel(
        first, lose_the_pod, call("run_command", command="echo 3 >>log; stat -c %a 'a b' >>log"), "ok"
    )
    toolset = SandboxToolset(namespace.backend(), spec=OPEN, checkpoint=True, exports={".": tmp_path / "out"})
    assert run_task(agent(durable=True, retries=1, toolsets=[toolset]), model, crash_at=5).tries == 3
    assert (tmp_path / "out/log").read_text() == "1\n2\n3\n700\n"
    assert (tmp_path / "out/a b/é").read_text().split() == [str(number) for number in range(1, 300_001)]
    assert (len(model.requests), namespace.items("pods")) == (4, [])


@pytest.mark.parametrize(
    "spec",
    [
        {"hostNetwork": True},
        {"automountServiceAccountToken": True},
        {"volumes": [{"name": "key", "secret": {"secretName": "key"}}]},
        {"securityContext": {"runAsNonRoot": False}},
        {"containers": [{"envFrom": [{"secretRef": {"name": "key"}}]}]},
        {"containers": [{}, {}]},
        "nodeSelector",
    ],
)
def test_a_template_cannot_bring_privileges_or_credentials(spec):
    with pytest.raises(AgentConfigError, match=r"pod_template\.spec"):
        KubernetesSandboxBackend(pod_template={"spec": spec})


def test_a_template_may_be_the_sdks_own_object():
    from kubernetes.client import V1Container, V1Pod, V1PodSpec

    KubernetesSandboxBackend(pod_template=V1Pod(spec=V1PodSpec(containers=[V1Container(name="base")], node_name="a")))
    with pytest.raises(AgentConfigError, match="hostPID"):
        KubernetesSandboxBackend(pod_template=V1Pod(spec=V1PodSpec(containers=[], host_pid=True)))
    with pytest.raises(AgentConfigError, match="not both"):
        KubernetesSandboxBackend(runtime_class="gvisor", pod_template={"spec": {"runtimeClassName": "kata"}})


def test_a_missing_extra_and_an_absent_cluster_are_terminal(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings = {
            "clusters": [{"name": "it", "cluster": {"server": f"http://127.0.0.1:{silent.getsockname()[1]}"}}],
            "users": [{"name": "it", "user": {"token": "token"}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        connection = {"conn_type": "kubernetes", "extra": {"kube_config": json.dumps(settings)}}
        monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES_DEFAULT", json.dumps(connection))
    assert "Check the Kubernetes connection" in refusal(KubernetesSandboxBackend())
    monkeypatch.setitem(sys.modules, "airflow.providers.cncf.kubernetes.hooks.kubernetes", None)
    assert "airflow-provider-agents[kubernetes]" in refusal(KubernetesSandboxBackend())
