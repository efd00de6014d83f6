"""Makes docs/api.md from the docstrings of the public names. Run this file to write it."""

import ast
import importlib
import inspect
import itertools
import re
import textwrap
import typing

import airflow_provider_agents
from airflow_provider_agents import testing
from tests.support.airflow import ROOT

PAGE = ROOT / "docs/api.md"
SECTIONS = {
    "Tasks": ("operators", "decorators", "tables"),
    "Inside a tool": ("journal", "runtime"),
    "Toolsets": ("toolsets", "hitl"),
    "Sandboxes": ("sandbox",),
    "Sub-agents": ("subagents", "hooks"),
    "Errors": ("errors",),
    "Testing": ("testing", "recordings"),
}
WITH_MEMBERS = {
    "AgentPlan",
    "Recording",
    "Resource",
    "SandboxBackend",
    "ScriptedEmbedder",
    "ScriptedModel",
    "SubagentSetup",
    "TaskRun",
    "Turn",
}
"""The classes whose methods users call or override."""
INTRODUCTION = """# API reference

Import these names from `airflow.providers.agents`, and those under [Testing](#testing) from
`airflow_provider_agents.testing`. Each later release keeps them working. No other name is public.

This page is made from the docstrings, by `python -m tests.api_reference`."""


def public_names():
    names = {name: getattr(module, name) for module in (airflow_provider_agents, testing) for name in module.__all__}
    return {**names, "SandboxBackendSuite": testing.SandboxBackendSuite}


def definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(value)))).body[0]


def default_of(node, module):
    """Return a default as the source has it, but with the value of a constant in place of its name."""
    text = ast.unparse(node)
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(value := eval(text, vars(module)), str | int):
        return repr(value)
    return text


def parameters(function, module):
    """Return the text of each parameter, without its annotation."""
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults

    def described(pairs):
        return [arg.arg + (f"={default_of(value, module)}" if value else "") for arg, value in pairs]

    star = [f"*{args.vararg.arg}"] if args.vararg else ["*"] * bool(args.kwonlyargs)
    keywords = described(zip(args.kwonlyargs, args.kw_defaults, strict=True))
    listed = [*described(zip(positional, defaults, strict=True)), *star, *keywords]
    return [text for text in listed if text not in ("self", "cls")] + ([f"**{args.kwarg.arg}"] if args.kwarg else [])


def members(node, module):
    """Yield a line for each public attribute and method of a class that has a docstring."""
    for member, following in itertools.pairwise([*node.body, None]):
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef) and (text := ast.get_docstring(member)):
            is_property = any("property" in ast.unparse(decorator) for decorator in member.decorator_list)
            name = member.name + ("" if is_property else f"({', '.join(parameters(member, module))})")
            name = f"async {name}" if isinstance(member, ast.AsyncFunctionDef) else name
        elif isinstance(member, ast.AnnAssign) and isinstance(following, ast.Expr):
            name, text = ast.unparse(member.target), following.value.value
        else:
            continue
        if not name.removeprefix("async ").startswith("_"):
            yield f"- `{name}`: {' '.join(text.split())}"


def signature(name, node, module):
    if isinstance(node, ast.ClassDef):
        init = next((member for member in node.body if getattr(member, "name", "") == "__init__"), None)
        fields = [member for member in node.body if isinstance(member, ast.AnnAssign)]
        is_record = node.decorator_list or any("BaseModel" in ast.unparse(base) for base in node.bases)
        if not (init or is_record):
            return None
        listed = parameters(init, module) if init else list(filter(None, (field_of(item, module) for item in fields)))
        if listed and not init and any("kw_only=True" in ast.unparse(it) for it in node.decorator_list):
            listed.insert(0, "*")
    else:
        listed = parameters(node, module)
    return f"`{name}({', '.join(listed)})`"


def field_of(node, module):
    name = ast.unparse(node.target)
    if name == "_":
        return "*"
    if name.startswith("_") or "ClassVar" in ast.unparse(node.annotation):
        return None
    if isinstance(node.value, ast.Call):
        return f"{name}=..."
    return name + (f"={default_of(node.value, module)}" if node.value else "")


def entry(name, value):
    node, module = definition(value), inspect.getmodule(value)
    text, *fields = re.split(r"^:(?=param |return:)", ast.get_docstring(node), flags=re.MULTILINE)
    rows = [" ".join(field.removeprefix("param ").split()).split(": ", 1) for field in fields]
    arguments = "\n".join(f"- **{argument}**: {meaning}" for argument, meaning in rows)
    inherited = (definition(base) for base in getattr(value, "__bases__", ()) if base.__name__ == "_StandIn")
    lines = (line for it in (node, *inherited) for line in members(it, module))
    listed = "\n".join(lines) if name in WITH_MEMBERS else ""
    call, text = signature(name, node, module), text.strip().replace("\n\n", "\n")
    if not (arguments or listed):
        return f"- {call or f'`{name}`'}: {text}".replace("\n", "\n  ")
    return "\n\n".join(filter(None, [f"### {name}", call, text, arguments, listed]))


def alias_entry(name):
    """A type alias has its docstring only in the source."""
    module = importlib.import_module(f"airflow_provider_agents.{airflow_provider_agents._MODULES[name]}")
    pairs = itertools.pairwise(ast.parse(inspect.getsource(module)).body)
    text = next(after for node, after in pairs if isinstance(node, ast.AnnAssign) and node.target.id == name)
    return f"- `{name}`: {text.value.value.strip()}".replace("\n\n", "\n  ")


def page():
    sections = {package: title for title, packages in SECTIONS.items() for package in packages}
    entries = {title: [] for title in SECTIONS}
    for name, value in sorted(public_names().items()):
        if typing.get_origin(value):
            entries["Tasks"].append(alias_entry(name))
            continue
        entries[sections[value.__module__.split(".")[1]]].append(entry(name, value))
    parts = [INTRODUCTION]
    for title, listed in entries.items():  # The names with no arguments to describe come first, in one list.
        short = "\n".join(it for it in listed if it.startswith("-"))
        parts += filter(None, [f"## {title}", short, *(it for it in listed if it.startswith("#"))])
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
