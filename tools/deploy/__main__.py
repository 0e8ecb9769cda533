"""Runs an example manifest on the CPU, in machines made of namespaces, and operates it as the manual says.

Each pod has its own address, its network policy, and the manifest's command and variables. Only the options
and variables for a CPU are added.
"""

import argparse
import concurrent.futures
import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.cluster import machines
from tools.deploy.manifests import Manifest
from tools.deploy.prometheus import Prometheus
from tools.engines import models, sglang_servers, vllm_servers
from tools.engines.process import HttpProcess, until

_ENGINES = {"vllm": vllm_servers, "sglang": sglang_servers}
_STUCK = "my-stuck-req"


class RunningPod(HttpProcess):
    def __init__(self, role, machine, manifest, engine, secret, logs):
        self.machine, self.pod = machine, manifest.pods[role]
        self.variables = manifest.variables(self.pod, machine.ip, secret)
        program, *arguments = manifest.command(self.pod, self.variables)
        options, on_the_cpu = engine.on_the_cpu(role) if role != "router" else ([], {})
        command = machine.inside(engine.PYTHON.with_name(program), *arguments, *options)
        super().__init__(command, self.pod.port("http"), logs / f"{role}.log", on_the_cpu | self.variables)
        self.url = f"http://{machine.ip}:{self.port}"

    def await_probes(self):
        for port, path in self.pod.probes():
            self.await_start(path[1:], f"http://{self.machine.ip}:{port}")

    def live_requests(self):
        """From the page that needs no secret."""
        text = self.get("metrics", f"http://{self.machine.ip}:{self.pod.port('pdfsm-status')}")
        return sum(
            float(line.split()[-1]) for line in text.splitlines() if line.startswith("pdfsm_requests{")
        )

    def pdfsm(self, *arguments):
        """As with `kubectl exec`."""
        command = self.machine.inside(sys.executable, "-m", "pdfsm", *arguments)
        done = subprocess.run(command, env=os.environ | self.variables, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    def requests(self, *arguments):
        return self.pdfsm("requests", f"{self.machine.ip}:{self.pod.port('pdfsm-status')}", *arguments)


def start(stack, engine, logs):
    manifest, secret = Manifest.of(engine), secrets.token_hex()
    machines.set_up_gateway()
    made = {role: machines.Machine(role, number, admitted=()) for number, role in enumerate(manifest.pods, 1)}
    ips = {role: each.ip for role, each in made.items()}
    names = "".join(f"{ips[role]} {pod.name}\n" for role, pod in manifest.pods.items())
    (logs / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n{names}")
    for role, machine in made.items():
        stack.callback(machine.stop)
        machine.admit(*manifest.admitted(manifest.pods[role], ips, machine.gateway))
        machines.run(machine.inside("mount", "--bind", logs / "hosts", "/etc/hosts"))
    pods = {}
    for roles in ("prefill", "decode"), ("router",):
        for role in roles:
            pods[role] = stack.enter_context(
                RunningPod(role, made[role], manifest, _ENGINES[engine], secret, logs)
            )
        for role in roles:
            pods[role].await_probes()
    return pods


def complete(router, seed, length=60):
    body = {"model": models.SMOL, "prompt": models.text(seed, length), "max_tokens": 6, "temperature": 0}
    status, answer = router.post("v1/completions", body)
    require(status == 200, f"status {status}: {answer}")
    return answer["choices"][0]["text"]


def check_serving(pods):
    for seed in range(3):
        expected = models.greedy(models.download(), models.prompt(seed, 60), 6)
        require(
            complete(pods["router"], seed) == models.as_text(expected), "the text differs from transformers'"
        )
    return "three answers equal those of transformers"


def check_doctor(pods):
    started = time.monotonic()
    status, text = pods["decode"].pdfsm("doctor", f"{pods['prefill'].pod.name}:8998")
    require(status == 0 and "over TCP" in text and "the models match" in text, text)
    return f"in {time.monotonic() - started:.1f} s\n{text}"


def check_stuck_request(pods, engine):
    """One side alone is called. It is then left to fail, for the dashboard."""
    if engine == "vllm":
        side, body = pods["prefill"], {"request_id": _STUCK, "kv_transfer_params": {"do_remote_decode": True}}
    else:
        room = {"bootstrap_host": pods["prefill"].pod.name, "bootstrap_port": 8998, "bootstrap_room": 7}
        side, body = pods["decode"], {"rid": _STUCK, **room}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        call = pool.submit(
            side.post, "v1/completions", body | {"model": models.SMOL, "prompt": "Hi", "max_tokens": 1}
        )
        until(lambda: re.search(f"{_STUCK}.* has been live", side.log.read_text()), "it is logged", 60)
        (status, story), (_, table) = side.requests(_STUCK), side.requests()
        require(status == 0 and "waiting for" in story and _STUCK in table.splitlines()[2], story + table)
        if engine == "sglang":  # The room's other half brings another prompt.
            pods["prefill"].post(
                "v1/completions", room | {"model": models.SMOL, "prompt": "Ho", "max_tokens": 1}
            )
        call.result()
    until(lambda: not side.live_requests(), "it has failed", 60)
    return f"\n{table}\n{story}"


def check_monitoring(prometheus, engine):
    count, alerts = prometheus.check_dashboard(engine), prometheus.alerts()
    require("PdfsmFellBackToTcp" in alerts and "PdfsmRankUnhealthy" not in alerts, alerts)
    return f"all {count} queries of the dashboard show data, and these alerts are raised: {sorted(alerts)}"


def check_drain(pods):
    """Prefill gets SIGTERM while it has requests."""
    prefill = pods["prefill"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(complete, pods["router"], 10 + each, 240) for each in range(4)]
        until(lambda: prefill.live_requests() >= 2, "prefill has requests", 60)
        os.kill(machines.only_child(prefill.process.pid), signal.SIGTERM)
        stopped = time.monotonic()
        served = sum(not each.exception() for each in calls)
    require(
        served == len(calls),
        f"only {served} of {len(calls)} were served: {[each.exception() for each in calls]}",
    )
    prefill.process.wait(120)
    return f"all {served} were served, and prefill had stopped after {time.monotonic() - stopped:.0f} s"


def require(condition, problem):
    if not condition:
        raise RuntimeError(problem)


def main():
    parser = argparse.ArgumentParser(prog="tools/run deploy", description=__doc__)
    parser.add_argument("engine", choices=_ENGINES)
    engine, logs, failures = parser.parse_args().engine, Path(tempfile.mkdtemp(prefix="pdfsm-")), 0
    print(f"The pods log to {logs}", flush=True)
    with contextlib.ExitStack() as stack:
        pods = start(stack, engine, logs)
        ports = [(pods[role], name) for role in ("prefill", "decode") for name in ("http", "pdfsm-status")]
        prometheus = Prometheus([f"{each.machine.ip}:{each.pod.port(name)}" for each, name in ports], logs)
        stack.enter_context(prometheus).await_start()
        checks = {
            "serving": lambda: check_serving(pods),
            "the doctor": lambda: check_doctor(pods),
            "a stuck request": lambda: check_stuck_request(pods, engine),
            "more serving": lambda: check_serving(pods),
            "monitoring": lambda: check_monitoring(prometheus, engine),
            "a graceful stop": lambda: check_drain(pods),
        }
        for name, check in checks.items():
            try:
                print(f"{name}: {check()}", flush=True)
            except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
                failures += 1
                print(f"{name} FAILED: {error}", flush=True)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
