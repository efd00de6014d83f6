import shutil
from pathlib import Path

import pytest

from tests.support.airflow import Airflow
from tests.support.warm_airflow import WarmAirflow

DAGS = Path(__file__).parent / "dags"


@pytest.fixture(scope="session")
def new_airflow(tmp_path_factory):
    """Return a function that makes an Airflow with an empty database and the given Dag files."""
    first = Airflow(tmp_path_factory.mktemp("migrated"), tmp_path_factory.mktemp("no-dags"))
    first.run("db", "migrate")
    made = []

    def make(*files, **options):
        home = tmp_path_factory.mktemp("airflow")
        shutil.copytree(first.home, home, dirs_exist_ok=True, ignore=shutil.ignore_patterns("airflow.cfg"))
        (home / "dags").mkdir()
        for path in (DAGS / file for file in files):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, home / "dags" / path.name)
        made.append(WarmAirflow(home, home / "dags", **options))
        return made[-1]

    yield make
    for airflow in made:
        airflow.close()
