"""Turns a folder of documents into a typed table, in a JSON Lines file under Airflow's home.

The invoices are synthetic. The model is a script, not an LLM, unless AIRFLOW_CONN_READER_LLM holds a connection.
A real one takes PDFs and pictures the same way.
"""

import os
import re
from datetime import date
from decimal import Decimal
from pathlib import Path

from airflow.providers.agents import AgentTableOperator, EachFile
from airflow.sdk import dag, task
from pydantic import BaseModel

from airflow_provider_agents.testing import ScriptedModel


class Invoice(BaseModel):
    number: str
    supplier: str
    issued: date
    total: Decimal
    currency: str


def scripted_reader(turn):
    _, document = turn.prompt
    fields = re.search(r"Invoice (.+)\nFrom: (.+)\nDate: (.+)\nTotal: (.+) (.+)", document.data.decode()).groups()
    return Invoice(**dict(zip(Invoice.model_fields, fields, strict=True)))


if "AIRFLOW_CONN_READER_LLM" not in os.environ:
    ScriptedModel(scripted_reader).serve("reader_llm")


@dag
def agents_invoices():
    read = AgentTableOperator(
        task_id="read",
        source=EachFile(f"{Path(__file__).parent}/data/invoices/*"),
        key="name",
        llm_conn_id="reader_llm",
        row_prompt="Extract the fields of this invoice.",
        output_type=Invoice,
        output_path=f"{os.environ.get('AIRFLOW_HOME', '.')}/invoices.jsonl",
        on_row_error="record",
        max_error_rate=0.1,
        durable=True,
    )

    @task
    def show(summary: dict):
        print(Path(summary["path"]).read_text(encoding="utf-8"))

    show(read.output)


agents_invoices()
