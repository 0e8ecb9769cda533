"""An engine or a router on loopback, in a process group of its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
START_TIMEOUT_S = 900
PATIENCE_S = 240
_OFFLINE = {"DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
_given_ports = set()


def free_port():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _given_ports and port < 55000:  # SGLang derives others by adding 10,000.
            _given_ports.add(port)
            return port


def until(condition, what, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.2)
    return result


class HttpProcess:
    READY_PATH = "health"
    headers = ()

    def __init__(self, command, port, log, environment):
        inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self._command, self._environment = [*map(str, command)], inherited | _OFFLINE | environment
        self.port, self.url, self.log = port, f"http://127.0.0.1:{port}", log
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self.log.open("a") as output:
            self.process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def await_start(self, path=None, url=None):
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                return self.get(path or self.READY_PATH, url)
            time.sleep(0.5)
        ending = "\n".join(line[:240] for line in self.log.read_text().splitlines()[-12:])
        raise RuntimeError(f"a server did not start. {self.log} ends:\n{ending}")

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def get(self, path, url=None):
        with _open(f"{url or self.url}/{path}", timeout=PATIENCE_S) as response:
            return response.read().decode()

    def open(self, path, body, patience_s=PATIENCE_S):
        headers = {"Content-Type": "application/json", **dict(self.headers)}
        request = urllib.request.Request(f"{self.url}/{path}", json.dumps(body).encode(), headers)
        try:
            return _open(request, timeout=patience_s)
        except urllib.error.HTTPError as error:
            return error

    def post(self, path, body, patience_s=PATIENCE_S):
        with self.open(path, body, patience_s) as response:
            text = response.read().decode()
            return response.status, json.loads(text) if text.startswith(("{", "[")) else text

    def stream(self, path, body, patience_s=PATIENCE_S):
        """Yields each server-sent event. Closing the generator hangs up."""
        with self.open(path, body | {"stream": True}, patience_s) as response:
            if response.status != 200:
                raise RuntimeError(f"status {response.status}: {response.read().decode()}")
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("metrics"))
        samples = [each for family in families for each in family.samples if each.name == name]
        values = [each.value for each in samples if labels.items() <= each.labels.items()]
        if not values:
            raise LookupError(f"there is no metric {name} with {labels}")
        return sum(values)
