"""A folder of small wheels, which is all that pip can see."""

import os
import zipfile

import pytest


class Wheels:
    def __init__(self, folder):
        self.folder = folder

    def add(self, name, version="1.0", *, requires=(), tag="py3-none-any"):
        module, info = name.lower().replace("-", "_"), f"{name.replace('-', '_')}-{version}.dist-info"
        metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        files = {
            f"{module}/__init__.py": f"VERSION, TAG = {version!r}, {tag!r}\n",
            f"{module}/größe.txt": "Größe",
            f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {line}" for line in requires)]),
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
            f"{info}/RECORD": "",
        }
        with zipfile.ZipFile(self.folder / f"{info.removesuffix('.dist-info')}-{tag}.whl", "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)


def only_from(folder):
    return {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder), "PIP_CONSTRAINT": ""}


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    (folder := tmp_path / "wheels").mkdir()
    for name, value in {**only_from(folder), "AIRFLOW__AGENTS__PACKAGES_PATH": str(tmp_path / "packages")}.items():
        monkeypatch.setenv(name, value)
    return Wheels(folder)
