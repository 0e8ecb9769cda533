"""`tests/conformance` runs the whole suite in each mode. There the staged one takes CMA."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.nixl
def test_over_tcp_no_late_write_lands_and_no_death_spreads():
    command = [sys.executable, "-m", "pdfsm", "conformance", "--transport", "nixl", "--option=mode=staged"]
    done = subprocess.run(
        [*command, "--only", "late-write", "peer-death"],
        env=os.environ | {"UCX_TLS": "^sm"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("2 passed, 0 failed\n"), done.stdout + done.stderr
