import ast
import re
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from airflow.providers.agents import AgentOperator
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from airflow_provider_agents.testing import ScriptedModel, run_task
from airflow_provider_agents.validation import rules
from tests import api_reference
from tests.support.airflow import ROOT

pytestmark = pytest.mark.airflow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE = sorted(ROOT.glob("airflow_provider_agents/**/*.py"))


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_run(page, monkeypatch, tmp_path):
    if "pydantic_ai_harness" in page.read_text():
        pytest.importorskip("pydantic_ai_harness", reason="It pins an older pydantic-ai.")
    module = types.ModuleType(f"sample_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(ROOT)
    for sample in samples(page):
        exec(compile(sample, page, "exec"), vars(module))
    for name, test in vars(module).items():
        if name.startswith("test_"):
            test(*[tmp_path][: test.__code__.co_argcount])


def test_the_recipe_for_traces_reaches_a_server_that_reads_otlp():
    spans, names = [], {"AgentOperator": AgentOperator}

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(span for it in sent.resource_spans for scope in it.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    exec(samples(ROOT / "docs/recipes.md")[-1], names)
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run_task(names["traced"](f"http://127.0.0.1:{server.server_port}"), ScriptedModel("Done."))
        server.shutdown()
    assert [span.name.split()[0] for span in spans] == ["chat", "invoke_agent"]
    assert "Summarise the day" not in str(spans)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (path or page.name)).read_text(errors="replace")
        headings = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall("^#+ (.*)", text, re.M)]
        assert not anchor or anchor in headings


def combinations():
    parts = rules.SANDBOX, rules.CODE_MODE, rules.SESSION, rules.UNDECLARED_SESSION, rules.MEMORY, rules.TABLE
    causes = [rules.FLAGS["durable"], rules.FLAGS["enable_hitl_review"], rules.APPROVAL]
    lines = [["", "What a new process would lack", *(cause.name for cause in causes)], ["---"] * (len(causes) + 2)]
    lines += [[p.name, p.holds, *("Refused" if cause.objection(p) else "Works" for cause in causes)] for p in parts]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def test_the_table_of_combinations_is_the_one_that_the_rules_give():
    assert combinations() in (ROOT / "docs/durability.md").read_text(), f"Put this in the page:\n{combinations()}"


def test_the_api_reference_is_the_one_that_the_docstrings_give():
    assert api_reference.PAGE.read_text() == api_reference.page(), "Run: python -m tests.api_reference"


def test_every_public_class_has_a_docstring():
    classes = [(path.name, node) for path in SOURCE for node in ast.parse(path.read_text()).body]
    public = [(file, node) for file, node in classes if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
    assert [(file, node.name) for file, node in public if not ast.get_docstring(node)] == []


@pytest.mark.heavy
def test_troubleshooting_quotes_messages_that_the_source_has():
    nodes = [node for path in SOURCE for node in ast.walk(ast.parse(path.read_text()))]
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) > 20
    assert [part for message in quoted for part in message.split("…") if part.strip() not in texts] == []


def test_the_architecture_page_names_files_and_functions_that_exist():
    places = re.findall(r"`([\w/]+\.py)`(?:, `([\w.]+)`)?", (ROOT / "docs/architecture.md").read_text())
    assert len(places) > 20
    for file, name in places:
        text = (ROOT / "airflow_provider_agents" / file).read_text()
        assert [part for part in name.split(".") if part and not re.search(rf"(def|class) {part}\b", text)] == []
