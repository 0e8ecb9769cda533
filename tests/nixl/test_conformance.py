"""The checks of the suite that rest on how UCX behaves. `docs/nixl.md` has the commands for all of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("mode", "transports"), [("read", "all"), ("staged", "all"), ("write", "all"), ("staged", "^sm")]
)
def test_no_late_write_lands_and_no_death_spreads(mode, transports):
    command = [sys.executable, "-m", "pdfsm", "conformance", "--transport", "nixl", f"--option=mode={mode}"]
    done = subprocess.run(
        [*command, "--only", "late-write", "peer-death"],
        env=os.environ | {"UCX_TLS": transports},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("2 passed, 0 failed\n"), done.stdout + done.stderr
