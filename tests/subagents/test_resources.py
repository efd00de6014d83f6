import pytest
from airflow.providers.agents import AgentDefinition, ResourceDescriptor, current_team
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import FunctionToolset

from airflow_provider_agents.testing import ScriptedModel, call, run_task
from tests.support.agents import agent
from tests.support.teams import EVENTS, Other, Store, Till


def store(label, **arguments):
    return ResourceDescriptor(Store, label=label, **arguments)


def found(*, root=(), middle=(), own=()):
    """Return what a grandchild's lookup of the Store "db" gives or raises."""
    seen = []

    async def look():
        try:
            seen.append(await current_team().resource("db", Store))
        except Exception as error:
            seen.append(error)

    deep = AgentDefinition(llm_conn_id="deep", toolsets=[FunctionToolset([look])], resources=dict(own))
    between = AgentDefinition(subagents={"next": deep}, resources=dict(middle))
    models = {"up": ScriptedModel(call("subagent_next", input="Go."), "ok"), "deep": ScriptedModel(call("look"), "ok")}
    run_task(agent(llm_conn_id="up", subagents={"next": between}, resources=dict(root)), models)
    return seen[0]


def test_lookup_is_the_child_and_then_the_root_by_name_and_type():
    above = {"root": {"db": store("root")}, "middle": {"db": store("middle")}}
    assert found(**above, own={"db": store("own")}).label == "own"
    assert found(**above).label == "root"
    assert found(**above, own={"db": ResourceDescriptor(Other)}).label == "root"
    assert isinstance(found(middle=above["middle"]), KeyError)


def test_an_own_resource_that_fails_to_open_has_no_fallback():
    assert str(found(root={"db": store("root")}, own={"db": store("own", broken=True)})) == "own is down"
    assert EVENTS == []


def test_dependencies_resolve_in_their_owners_scope_and_close_last():
    db = found(root={"db": store("db", needs="keys"), "keys": store("root keys")}, own={"keys": store("own keys")})
    assert db.dependency.label == "root keys"
    assert EVENTS == ["open root keys", "open db", "close db", "close root keys"]


def test_resources_that_need_each_other_are_an_error():
    error = found(root={"db": store("db", needs="keys"), "keys": store("keys", needs="db")})
    assert "need each other" in str(error)


@pytest.mark.parametrize("till", [Till, lambda: ResourceDescriptor(Till)], ids=["live", "described"])
@pytest.mark.parametrize("shared", [True, False])
def test_siblings_share_the_roots_toolset_which_stays_open_until_the_end(till, shared):
    child = AgentDefinition(llm_conn_id="kid", toolsets=["till"], resources={} if shared else {"till": till()})
    parent = ScriptedModel(call("subagent_a", input="Go."), call("subagent_b", input="Go."), "done")
    task = agent(llm_conn_id="root", subagents={"a": child, "b": child}, resources={"till": till()})
    run_task(task, {"root": parent, "kid": ScriptedModel(call("total"), "ok")})
    assert (
        ["enter till", "total", "total", "exit till"] if shared else ["enter till", "total", "exit till"] * 2
    ) == EVENTS


def test_a_plain_function_has_no_team():
    with pytest.raises(AirflowFailException, match="async tool"):
        run_task(agent(agent_params={"tools": [current_team]}), ScriptedModel(call("current_team")))
