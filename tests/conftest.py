"""Gives each test process an Airflow home of its own, before anything imports Airflow."""

import atexit
import os
import shutil
import tempfile

HOME = tempfile.mkdtemp(prefix="airflow-agents-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("AIRFLOW_", "OPENAI_", "ANTHROPIC_", "MODAL_", "AWS_"))]:
    del os.environ[name]
os.environ.update(AIRFLOW_HOME=HOME, AIRFLOW__CORE__LOAD_EXAMPLES="False", PYDANTIC_AI_NO_VERSION_CHECK="1")
