"""Tiny runs of `pdfsm bench`. No timing is asserted."""

import concurrent.futures
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pdfsm import cli
from pdfsm.bench import rows
from tests.ops.probes import free_ports

ROOT = Path(__file__).parents[2]
BENCH = [sys.executable, "-m", "pdfsm", "bench"]


def listening_under(session):
    listing = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
    members = subprocess.run(["pgrep", "-s", str(session)], capture_output=True, text=True).stdout.split()
    ours = [line for line in listing.splitlines() if any(f"pid={pid}," in line for pid in members)]
    return {int(line.split()[3].rpartition(":")[2]) for line in ours}


def bench(*arguments, status=0, **environment):
    command = [*BENCH, "--quick", "--json", "-", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, cwd=ROOT)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout or "null"), done.stderr


@pytest.mark.mooncake
def test_every_row_runs_and_is_drawn(tmp_path):
    report, shown = bench()
    results = report["results"]
    assert {result["row"] for result in results} == rows.CPU.keys()
    assert all(series["median"] > 0 for result in results for series in result["series"])
    assert all((result["met"] is None) == (result["target"] is None) for result in results)
    assert all(result["name"] in shown for result in results)

    results[1] |= {"name": "a <b> & c | d", "met": False}
    (tmp_path / "report.json").write_text(json.dumps(report))
    command = [sys.executable, "-m", "tools.chart", tmp_path / "report.json", "--svg", tmp_path / "chart.svg"]
    table = subprocess.check_output(command, text=True, cwd=ROOT).splitlines()
    assert len(table) == 2 + len(results)
    assert r"a \<b> & c \| d" in table[3] and "MISSED" in table[3]
    assert "a <b> & c | d" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


@pytest.mark.mooncake
def test_busy_hosts_are_compared_with_idle_ones_on_every_path():
    report, shown = bench("--only", "busy-host")
    assert [result["name"] for result in report["results"]] == [
        f"{work}, busy hosts, {via}"
        for via in (
            "local (shared_memory)",
            "tcp (tcp_direct)",
            "tcp (tcp_staged)",
            "Mooncake TCP (staged)",
            "Mooncake TCP (direct)",
        )
        for work in ("standard request", "burst")
    ]
    assert shown.count("baseline: pdfsm, idle hosts") == shown.count("at most 1.5x + 8 ms = ") == 10


@pytest.mark.mooncake
def test_the_gpu_rows_run_on_the_cpu():
    targets = {
        "gpu-burst": ["value"],
        "gpu-no-ipc": ["cost"] * 3,
        "gpu-staged": ["rate"] * 4,
        "gpu-busy-host": ["cost"] * 8,
        "gpu-tcp": ["cost"],
    }
    script = (
        "import functools, sys\n"
        "from pdfsm import cli\n"
        "from pdfsm.bench import rows\n"
        "for name in sys.argv[1:]:\n"
        "    rows.CPU[name] = functools.partial(rows.GPU.pop(name), device='cpu')\n"
        "sys.exit(cli.main(['bench', '--quick', '--json', '-', '--only', *sys.argv[1:]]))\n"
    )
    results = json.loads(subprocess.check_output([sys.executable, "-c", script, *targets], cwd=ROOT))[
        "results"
    ]
    assert [(each["row"], each["target"] and each["target"]["kind"]) for each in results] == [
        (row, kind) for row, kinds in targets.items() for kind in kinds
    ]
    assert all(
        each["name"].endswith(("(shared_memory)", "(staged)", "(tcp_staged)")) for each in results[:-1]
    )
    assert results[-1]["series"][1]["label"] == "2 plain sockets"
    assert len({each["name"] for each in results}) == len(results)


def test_a_transport_that_corrupts_fails_its_row(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes\n"
        "from pdfsm.kernels import host_copy\n"
        "def prepare(plan, whole=host_copy.prepare):\n"
        "    def corrupt():\n"
        "        ctypes.c_uint8.from_address(int(plan[0].addresses(plan[0].dst)[0])).value += 1\n"
        "    return [*whole(plan), corrupt]\n"
        "host_copy.prepare = prepare\n"
    )
    report, _ = bench("--only", "local", "plan", status=1, PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert "wrong bytes" in report["failures"]["local"]
    assert [result["row"] for result in report["results"]] == ["plan"]


@pytest.mark.mooncake
def test_a_trace_is_replayed_by_two_halves(tmp_path):
    trace = [
        {
            "timestamp": 50 * n,
            "input_length": 1100 + 97 * n,
            "output_length": n,
            "hash_ids": [0, n % 3, *[n] * 9],
        }
        for n in range(40)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, trace)))
    low, listening = free_ports(40), set()
    secret = {"PDFSM_SECRET": "both know it", "PDFSM_PORT_RANGE": f"{low}-{low + 39}"}
    with subprocess.Popen(
        [*BENCH, "--serve", "0"],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | secret,
        cwd=ROOT,
        start_new_session=True,
    ) as decode:
        try:
            address = decode.stdout.readline().split()[-1]
            assert "same secret" in bench("--connect", address, status=2, PDFSM_SECRET="another")[1]
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                run = pool.submit(bench, "--connect", address, "--trace", tmp_path / "trace.jsonl", **secret)
                while not concurrent.futures.wait([run], 0.05).done:
                    listening |= listening_under(decode.pid)
            report, _ = run.result()
        finally:
            decode.terminate()
    assert len(listening) > 2 and listening <= set(range(low, low + 40))
    whole = report["results"][0]
    assert [series["role"] for series in whole["series"]] == ["pdfsm", "baseline"]
    assert whole["requests"] == 40
    assert 0 < whole["size_bytes"] < 128 * sum(row["input_length"] for row in trace)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--only nothing", "no row 'nothing'"),
        ("--prefill-tp 3", "3 ranks cannot share 8"),
        ("--tokens 16000000 --layers 4000", "lower --tokens"),
        ("--trace /nowhere", "/nowhere cannot be read"),
        ("--trace t --page-size 48", "must divide"),
        ("--trace t --speed nan", "--speed"),
        ("--json /nowhere/out.json", "cannot write"),
        ("--peers /nowhere", "holds no peers"),
        ("--serve 0", "PDFSM_SECRET"),
    ],
)
def test_bad_flags_are_refused_at_once(capsys, monkeypatch, arguments, cause):
    monkeypatch.delenv("PDFSM_SECRET", raising=False)
    assert cli.main(["bench", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
