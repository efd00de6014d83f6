import pytest


@pytest.fixture(autouse=True)
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__AGENTS__CHECKPOINT_PATH", str(path := tmp_path / "checkpoints"))
    return path
