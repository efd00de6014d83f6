"""What is said, when the Dag is parsed, of arguments that cannot work."""

import functools

import pytest
from airflow.providers.agents import AgentConfigError, AgentDefinition, InternalSubagent, MCPToolset
from pydantic_ai import Agent, FunctionToolset, Tool
from pydantic_ai.capabilities import Toolset

from tests.support.agents import agent
from tests.support.tables import labelling


def look() -> str: ...


def find() -> str: ...


def tools(*functions):
    return FunctionToolset(functions or [look])


def team(**definition):
    return {"kid": InternalSubagent(AgentDefinition(**definition))}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"durable": "yes"}, "durable must be True or False, not 'yes'"),
        ({"toolsets": tools()}, "toolsets must be a list of .* not this FunctionToolset"),
        ({"toolsets": (FunctionToolset,)}, "not this tuple"),
        ({"agent_params": {"model": "m"}}, "agent_params has 'model'. Use the task's llm_conn_id and model_id"),
        ({"usage_limits": {"request_limit": 1.5}}, "usage_limits is not valid"),
        ({"usage_limits": {"requests": "{{ 1 }}"}}, "'requests' is not a limit"),
        ({"deps_factory": dict.copy, "agent_params": {"deps": 1}}, "it has deps_factory, and deps in agent_params too"),
        ({"agent": Agent(), "agent_params": {"deps": 1, "retries": 2}}, "'retries' in agent_params would replace"),
        (
            {"toolsets": [tools()], "capabilities": [Toolset(tools())]},
            r"'look', in toolsets\[0\] and capabilities\[0\]",
        ),
        (
            {"toolsets": [tools()], "agent_params": {"tools": [find, look]}},
            r"'look', in .* agent_params\['tools'\]\[1\]",
        ),
        ({"toolsets": [tools().renamed({"find": "look"}), tools(find)]}, "two tools are named 'find'"),
        ({"toolsets": [tools(look, find).renamed({"seek": "look"}), tools(find)]}, "two tools are named 'find'"),
        (
            {"toolsets": [tools(Tool(look, name="subagent_kid"))], "subagents": team()},
            "named 'subagent_kid', in subagents",
        ),
        (
            {"subagents": team(toolsets=["own", tools()], resources={"own": tools()})},
            r"'look', in subagents.*kid.*toolsets\[0\]",
        ),
        (
            {"subagents": team(toolsets=["shared", tools()]), "agent_resources": {"shared": tools()}},
            "two tools are named 'look'",
        ),
        (
            {"toolsets": [functools.reduce(lambda it, _: it.prefixed("a"), range(64), tools())]},
            r"toolsets\[0\] is nested more than 64 deep",
        ),
    ],
)
def test_an_agent_task(arguments, said):
    with pytest.raises(AgentConfigError, match=f"^Task 'work': .*{said}"):
        agent(**arguments)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"combine_prompt": "Sum."}, "combine_prompt"),
        ({"split": "body", "max_prompt_tokens": 99}, "combine_prompt"),
        ({"agent": Agent(tools=[look]), "rows_per_request": 2}, "rows_per_request"),
    ],
)
def test_a_table_task(arguments, said):
    with pytest.raises(AgentConfigError, match=said):
        labelling(**arguments)


def plain_client():
    from pydantic_ai.mcp import MCPToolset

    return MCPToolset("http://127.0.0.1:9/mcp")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: [MCPToolset("mcp")], r"the MCP server at toolsets\[0\], which is not declared stateless"),
        (lambda: [MCPToolset("mcp", stateful=True)], r"the stateful MCP server at toolsets\[0\]:"),
        (lambda: [plain_client().with_metadata(stateful=True)], r"the stateful MCP server at toolsets\[0\] >"),
        (
            lambda: [plain_client().with_metadata(stateful=False), plain_client()],
            r"at toolsets\[1\], which is not declared",
        ),
    ],
)
def test_a_durable_task_with_a_server_that_may_keep_state(make, said):
    with pytest.raises(AgentConfigError, match=said):
        agent(durable=True, toolsets=make())
    agent(durable=True, toolsets=[plain_client().with_metadata(stateful=False), MCPToolset("mcp", stateful=False)])
