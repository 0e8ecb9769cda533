"""The examples of docs/schedulers.md, run as that page says."""

import contextlib
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
LOOP = DOCS / "examples" / "batching_loop.py"


@contextlib.contextmanager
def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with subprocess.Popen(
        [*launcher, f"--nproc-per-node={ranks}", LOOP, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun passes this on to its ranks.


def outcomes(process, ranks):
    output = process.communicate(timeout=150)[0]
    assert process.returncode == 0, output
    first, *others = [re.findall(rf"rank {rank} request (\d+): (.*)", output) for rank in range(ranks)]
    assert all(each == first for each in others), output
    assert len(first) == 12, output
    return {int(request): outcome for request, outcome in first}


def test_the_batching_loop_runs_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with torchrun(2, "prefill", port) as prefill, torchrun(2, "decode", port) as decode:
        decoded, sent = outcomes(decode, 2), outcomes(prefill, 2)
    assert re.match("aborted: .*the client hung up", decoded.pop(7))
    assert re.match("peer_aborted: .*the client hung up", sent.pop(7))
    assert set(decoded.values()) == {"decoded, with the right bytes"}
    assert set(sent.values()) == {"sent"}


def test_the_batching_loop_is_under_100_lines():
    assert len(LOOP.read_text().splitlines()) < 100


def test_events_can_be_awaited(capsys):
    runpy.run_path(str(DOCS / "examples" / "asyncio_events.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "Succeeded(request_id='1') RemotePrefillDone(request_id='1', first_token=None, num_tokens=32)",
        "the bytes match: True",
        "nobody sent room 2; requests in flight: 0",
    ]
