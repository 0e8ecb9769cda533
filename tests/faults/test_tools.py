"""The soak and the cut link, and that the soak notices what it is there to find."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import skip_or_fail
from tools import cut_link, soak


@pytest.mark.mooncake
def test_a_cut_link_ends_both_sides_in_time_and_heals():
    script = Path(cut_link.__file__)
    run = subprocess.run([sys.executable, script, "--peer-timeout-s", "2"], capture_output=True, text=True)
    if run.returncode == cut_link.NOT_PERMITTED:
        skip_or_fail("namespaces", run.stderr)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("with PEER_LOST") == 4 and run.stdout.count("every value is right") == 2


def test_a_cluster_behind_firewalls_and_nat_outlives_a_cut_and_a_kill():
    command = [Path(soak.__file__).with_name("targets") / "cluster", "--short", "--seconds", "4"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    if run.returncode == cut_link.NOT_PERMITTED:
        skip_or_fail("namespaces", run.stderr)
    assert run.returncode == 0 and "and 0 had a wrong byte" in run.stdout, run.stdout + run.stderr


def test_a_short_soak(transport, capsys):
    assert soak.soak(soak.parse(["--requests", "3000", "--transport", transport["transport"]])) == []
    assert capsys.readouterr().out.count("succeeded and were checked") == 2


class CarelessPrefill(soak.Prefill):
    """Fills one request with the values of another."""

    def values(self, request, start):
        return super().values(request, start) + (request.number % 50 == 49)


class SilentPrefill(soak.Prefill):
    def start(self, name, request):
        if request.number < 30:
            super().start(name, request)


class ImpatientDecode(soak.Decode):
    def run(self):
        soak.HANG_S = 0.5
        super().run()


@pytest.mark.parametrize(
    ("sides", "finding"),
    [((CarelessPrefill, soak.Decode), "wrong bytes"), ((SilentPrefill, ImpatientDecode), "hangs")],
    ids=["wrong bytes", "hang"],
)
def test_the_soak_notices(sides, finding):
    assert finding in soak.soak(soak.parse(["--transport", "local"]), sides)[0]


def test_the_soak_notices_growth():
    def samples(bytes_each=0, threads=0, descriptors=0):
        return [
            soak.Sample(n * 10_000, n * 10_000 * bytes_each, n * threads, n * descriptors)
            for n in range(1, 11)
        ]

    assert soak.growth(samples()) == []
    for leak, name in (
        ({"bytes_each": 32}, "rss"),
        ({"threads": 1}, "threads"),
        ({"descriptors": 1}, "descriptors"),
    ):
        (problem,) = soak.growth(samples(**leak))
        assert problem.startswith(name)
