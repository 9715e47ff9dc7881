import shutil
import subprocess
import sys

import pytest

from tests.backends.building import ROOT
from tests.install.environments import Environment


@pytest.fixture(scope="session")
def distributions(tmp_path_factory):
    """A folder with the sdist, and the manylinux wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(["make", "wheel", f"WHEELS={folder}", f"PYTHON={sys.executable}"], cwd=ROOT, check=True)
    return folder


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")  # pytest would keep its gigabytes.
