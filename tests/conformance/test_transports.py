"""Every transport passes the whole suite on each of its paths, run as a user would."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdfsm.conformance.suite import CHECKS

MOONCAKE = pytest.mark.mooncake
GPU = [pytest.mark.gpu, pytest.mark.timeout(900)]
NIXL = pytest.mark.nixl


def case(name, *runs, marks=()):
    return pytest.param([run.split() for run in runs], marks=marks, id=name)


def conformance(environment, *arguments):
    command = [sys.executable, "-m", "pdfsm", "conformance", "--transport", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


NIXL_PATHS = [f"nixl --path {mode} --option mode={mode}" for mode in ("read", "write", "staged")]


@pytest.mark.parametrize(
    "runs",
    [
        case("local", "local", "flawed --mode read --option flaw=none"),
        case("example", "sockets", "sockets --mode write --option direct=true"),
        case("tcp", "tcp --path tcp_direct", "tcp --path tcp_staged --option compression=on"),
        case("mooncake", "mooncake --path direct", "mooncake --path staged", marks=[MOONCAKE]),
        case("nixl", *NIXL_PATHS, marks=[NIXL]),
        *(
            case(f"gpu-{path}", f"local --path {path} --device cuda", marks=GPU)
            for path in ("cuda_ipc", "device_ring", "shared_memory")
        ),
        case("gpu-tcp", "tcp --path tcp_staged --device cuda", marks=GPU),
        case("gpu-mooncake", "mooncake --path staged --device cuda", marks=[MOONCAKE, *GPU]),
        # Without a card, a write into GPU memory is refused.
        case("gpu-nixl", *(f"{run} --device cuda" for run in NIXL_PATHS[::2]), marks=[NIXL, *GPU]),
    ],
)
def test_each_path_passes_every_check(environment, runs):
    # A run waits about half of its time.
    with ThreadPoolExecutor(len(runs)) as pool:
        results = list(pool.map(lambda arguments: conformance(environment, *arguments), runs))
    for result in results:
        assert result.returncode == 0, result.stdout + result.stderr
        # Only a staged path carries embeddings.
        assert f"{len(CHECKS) - ('(mode staged)' not in result.stdout)} passed, 0 failed" in result.stdout


def test_a_failure_shows_its_cause_and_sets_the_status(environment):
    only = ["--only", "peer-death", "exact-bytes"]
    result = conformance(environment, "flawed", "--path=direct", "--option=flaw=dies-with-peer", *only)
    assert result.returncode == 1, result.stdout + result.stderr
    for text in (
        "ok    exact-bytes",
        "FAIL  peer-death",
        "crashed with SIGABRT",
        "in send",
        "1 passed, 1 failed",
    ):
        assert text in result.stdout


MISTAKES = {
    "pigeon": "must be one of auto, tcp, mooncake, local, nixl, flawed, sockets, not 'pigeon'",
    "local --only fence": "there is no check 'fence'; choose from exact-bytes",
    "local --path direct": "local has no path 'direct', only cuda_ipc (mode read)",
    "local --path cuda_ipc": "the path cuda_ipc is not offered, as the data is in host memory",
    "local --mode write": "local offers no such path here",
    "sockets --option colour=red": "sockets has only the option 'direct', not colour",
    "sockets --option direct=true --path direct --only embeddings": "none of these checks applies",
}


def test_a_run_that_would_test_nothing_is_refused_in_one_line(environment):
    program = (
        "import sys, pdfsm.cli\n"
        "for each in sys.argv[1:]:\n"
        "    assert pdfsm.cli.main(['conformance', '--transport', *each.split()]) == 2"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, *MISTAKES], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    for line, text in zip(result.stderr.splitlines(), MISTAKES.values(), strict=True):
        assert text in line
