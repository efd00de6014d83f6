import fcntl
import shutil
from pathlib import Path

import pytest

from tests.support.airflow import Airflow
from tests.support.warm_airflow import WarmAirflow

DAGS = Path(__file__).parent / "dags"


@pytest.fixture(scope="session")
def migrated(tmp_path_factory, worker_id):
    """An Airflow home with an empty database, which the first test process to ask makes for them all."""
    shared = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    with (shared / "migrated.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "migrated").exists():
            Airflow(home := tmp_path_factory.mktemp("migrating"), tmp_path_factory.mktemp("no-dags")).run(
                "db", "migrate"
            )
            home.rename(shared / "migrated")
    return shared / "migrated"


@pytest.fixture(scope="session")
def new_airflow(tmp_path_factory, migrated):
    """Return a function that makes an Airflow with an empty database and the given Dag files."""
    made = []

    def make(*files, **options):
        home = tmp_path_factory.mktemp("airflow")
        shutil.copytree(migrated, home, dirs_exist_ok=True, ignore=shutil.ignore_patterns("airflow.cfg"))
        (home / "dags").mkdir()
        for path in (DAGS / file for file in files):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, home / "dags" / path.name)
        made.append(WarmAirflow(home, home / "dags", **options))
        return made[-1]

    yield make
    for airflow in made:
        airflow.close()
