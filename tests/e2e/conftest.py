import shutil
from pathlib import Path

import pytest

from tests.support.airflow import Airflow

DAGS = Path(__file__).parent / "dags"
FASTER = Path(__file__).parent / "faster"


@pytest.fixture(scope="session")
def new_airflow(tmp_path_factory):
    """Return a function that makes an Airflow with an empty database and the given Dag files."""
    first = Airflow(tmp_path_factory.mktemp("migrated"), tmp_path_factory.mktemp("no-dags"))
    first.run("db", "migrate")

    def make(*files, **options):
        home = tmp_path_factory.mktemp("airflow")
        shutil.copytree(first.home, home, dirs_exist_ok=True, ignore=shutil.ignore_patterns("airflow.cfg"))
        (home / "dags").mkdir()
        for path in (DAGS / file for file in files):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, home / "dags" / path.name)
        airflow = Airflow(home, home / "dags", **options)
        airflow.env["PYTHONPATH"] += f":{FASTER}"
        airflow.env["AIRFLOW__CORE__PLUGINS_FOLDER"] = str(FASTER / "plugins")
        return airflow

    return make
