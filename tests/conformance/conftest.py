import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def list_transports(folder, package, **entry_points):
    """Makes `folder` look as if pip had installed that package there."""
    info = folder / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    lines = [f"{name} = {value}" for name, value in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[pdfsm.transports]", *lines]))


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder in which pip has installed the example, beside its flawed variants."""
    folder = tmp_path_factory.mktemp("site")
    flags = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    example = ROOT / "docs" / "examples" / "socket_transport"
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, "--target", folder, example], check=True)
    shutil.copy(Path(__file__).with_name("flawed.py"), folder)
    list_transports(folder, "flawed", flawed="flawed:paths")
    return folder


@pytest.fixture(scope="session")
def environment(site):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(site)])}
