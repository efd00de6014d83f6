"""Gives each test process an Airflow home of its own, before anything imports Airflow."""

import atexit
import gc
import os
import shutil
import tempfile
from collections import Counter

HOME = tempfile.mkdtemp(prefix="airflow-agents-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
VENDORS = ("AIRFLOW_", "OPENAI_", "ANTHROPIC_", "MODAL_", "AWS_", "AZURE_", "GOOGLE_", "GEMINI_")
for name in [name for name in os.environ if name.startswith(VENDORS)]:
    del os.environ[name]
os.environ.update(AIRFLOW_HOME=HOME, AIRFLOW__CORE__LOAD_EXAMPLES="False", PYDANTIC_AI_NO_VERSION_CHECK="1")
os.environ.update(MODAL_SERVER_URL="http://127.0.0.1:9", MODAL_CONFIG_PATH=f"{HOME}/modal.toml")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", AWS_ENDPOINT_URL="http://127.0.0.1:9")
if not {"AGENTS_TEST_LLM", "AGENTS_TEST_MODAL", "AGENTS_TEST_SBX"} & os.environ.keys():
    os.environ.pop("SSL_CERT_FILE", None)  # Each HTTP client would read all its certificates, and none needs one.
    os.environ["SSL_CERT_DIR"] = HOME

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest_plugins = ["tests.selection"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    """The process that only deals out tests would spend seconds on importing Airflow before the others could start."""
    if hasattr(config, "workerinput") or not getattr(config.option, "numprocesses", None):
        gc.set_threshold(50_000, 20, 20)
        for fixtures in ("backends", "buckets", "databases", "wheels"):
            config.pluginmanager.import_plugin(f"tests.support.{fixtures}")


def pytest_collection_finish():
    gc.freeze()  # What has been imported lives as long as the process, so no collection need go through it.


def pytest_terminal_summary(terminalreporter):
    """Say why tests were skipped, once for each reason."""
    for reason, count in Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ())).items():
        terminalreporter.line(f"{count:4} {reason}")


@pytest.fixture
def secret():
    """A value that Airflow knows to be secret, as it does once a task has read it from a connection."""
    from airflow.sdk.log import mask_secret

    mask_secret(value := "hunter2-canary-5f1c")
    return value


@pytest.fixture(autouse=True)
def no_secrets_of_other_tests():
    from airflow.sdk._shared.secrets_masker import reset_secrets_masker

    reset_secrets_masker()


@pytest.fixture
def storage(tmp_path, monkeypatch):
    """The folder that checkpoints and large values go to."""
    monkeypatch.setenv("AIRFLOW__AGENTS__CHECKPOINT_PATH", str(path := tmp_path / "checkpoints"))
    return path


@pytest.fixture
def log(monkeypatch):
    """The lines that agent tasks log."""
    from airflow_provider_agents.operators.base import BaseAgentOperator
    from tests.support.agents import Log

    monkeypatch.setattr(BaseAgentOperator, "log", lines := Log())
    return lines
