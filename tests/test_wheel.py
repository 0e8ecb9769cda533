"""The wheel works away from the checkout. It borrows this environment's dependencies, and nothing else."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


def output(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_wheel(folder):
    output(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    venv.create(folder / "env", symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", folder / "env/bin/python")
    output(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel, cwd=folder)
    (packages,) = folder.glob("env/lib/python*/site-packages")
    # Python does not follow the .pth files of these folders, so the editable checkout stays out of reach.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return packages / "pdfsm"


def test_the_installed_wheel_is_complete_and_runs(tmp_path):
    package = install_wheel(tmp_path)
    python, pdfsm = tmp_path / "env/bin/python", tmp_path / "env/bin/pdfsm"
    assert Path(output(python, "-c", "import pdfsm; print(pdfsm.__file__)", cwd=tmp_path)).parent == package

    assert (package / "py.typed").is_file() and not list(package.rglob("simulator"))
    for pattern in ("specs/*.toml", "specs/v1/*.toml", "specs/v2/*.toml"):
        specs = {path.name: path.read_bytes() for path in ROOT.glob(pattern)}
        assert specs
        assert {path.name: path.read_bytes() for path in package.glob(pattern)} == specs

    plugins = "importlib.metadata.distribution('pdfsm').entry_points.select(group='sglang.srt.plugins')"
    program = f"import importlib.metadata; print({plugins}['pdfsm'].load().__code__.co_filename)"
    assert Path(output(python, "-c", program, cwd=tmp_path)).is_relative_to(package)

    assert "follows the specs" in output(pdfsm, "trace", ROOT / "tests/migrate/traces_v1/fence", cwd=tmp_path)

    assert "collision" in output(pdfsm, "check", "--scenario=collision", cwd=tmp_path)
    report = json.loads(output(pdfsm, "demo", "--model=tiny", "--json", cwd=tmp_path))
    assert report["match"] is True
    assert report["bytes_moved"] > 0
