"""However the demo is ended, nothing of it stays behind."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import attrs
import pytest

ENDLESS = ["demo", "--model=tiny", "--transport=local", "--decode-tp=2", "--max-new-tokens=4096"]


def processes_of(session):
    alive = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, its_session = stat.read_text().rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                alive.append(int(stat.parent.name))
    return alive


@attrs.frozen
class Decoding:
    router: subprocess.Popen
    ranks: list[int]
    shared_files: set[str]

    def end(self):
        errors = self.router.communicate(timeout=60)[1]
        deadline_s = time.monotonic() + 30
        while processes_of(self.router.pid) and time.monotonic() < deadline_s:
            time.sleep(0.05)
        assert processes_of(self.router.pid) == []
        assert [path for path in self.shared_files if os.path.exists(path)] == []
        assert "Traceback" not in errors
        return errors


@pytest.fixture
def decoding(tmp_path):
    """A demo that has moved a cache, and has thousands of tokens left to decode."""
    with subprocess.Popen(
        [sys.executable, "-m", "pdfsm", *ENDLESS, *["--prompt=go on"] * 8],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as router:
        try:
            assert any("Success" in line for line in router.stdout), router.stderr.read()
            ranks = [pid for pid in processes_of(router.pid) if pid != router.pid]
            assert len(ranks) == 3
            maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in ranks)
            yield Decoding(router, ranks, set(re.findall(r"/dev/shm/\S+", maps)))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(router.pid, signal.SIGKILL)


def test_ctrl_c(decoding, tmp_path):
    os.killpg(decoding.router.pid, signal.SIGINT)
    assert decoding.end().strip() == "pdfsm: interrupted"
    assert decoding.router.returncode == 130
    assert list(tmp_path.glob("pdfsm*")) == []


def test_a_killed_rank_is_named(decoding):
    os.kill(max(decoding.ranks), signal.SIGKILL)
    assert re.search(r"rank \d died with exit status -9", decoding.end())
    assert decoding.router.returncode == 1


def test_ranks_end_with_a_killed_router(decoding):
    decoding.router.kill()
    decoding.end()
