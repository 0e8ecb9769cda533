"""Whole TokenSpeed servers on a CPU, for a process that does not import TokenSpeed itself."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from tools.engines.process import until

ROOT = Path(__file__).parents[2]
PATIENCE_S = int(os.environ.get("TEST_PATIENCE_S", 300))
OPTIONS = {
    "device": "cpu",
    "dtype": "bfloat16",
    "yarn_ramp_mask_device": "cpu",
    "comm_fusion_max_num_tokens": 0,
    "host": "127.0.0.1",
    "enforce_eager": True,
    "disable_prefill_graph": True,
    "disable_autotune": True,
    "disable_kvstore": True,
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "enable_output_logprobs": True,
    "enable_metrics": True,
    "max_total_tokens": 1024,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "chunked_prefill_size": 32,
    "prefix_granularity": 16,
    "log_level": "info",
}
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Below the ports that the kernel hands out. TokenSpeed takes some up to 1,000 above its own.
_ports = itertools.cycle(range(10000 + os.getpid() % 50 * 20, 30000, 1100))


def _free_port():
    while True:
        port = next(_ports)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Launcher:
    def __init__(self, packages, folder):
        self._folder, self._numbers = Path(folder), itertools.count()
        paths = [ROOT, ROOT / "tools/tokenspeed/without_gpu", packages, *sys.path]
        env = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        # prometheus_client picks its storage as it is imported, which here is before a server starts.
        env |= {"PROMETHEUS_MULTIPROC_DIR": str(folder), "HF_HUB_OFFLINE": "1"}
        self.environment = os.environ | env
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tools.tokenspeed.front"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.environment,
        )

    def start(self, model, mode="null", env=None, **options):
        """It returns at once. The server is a context manager, and its first call waits for it."""
        folder, port = self._folder / f"{mode}-{next(self._numbers)}", _free_port()
        (folder / "metrics").mkdir(parents=True)
        options = OPTIONS | {"model": str(model), "disaggregation_mode": mode, "port": port} | options
        options |= {"disaggregation_bootstrap_port": port + 1, "dist_init_addr": f"127.0.0.1:{port + 2}"}
        env = {"PROBES": str(folder), "PROMETHEUS_MULTIPROC_DIR": str(folder / "metrics"), **(env or {})}
        order = {"options": options, "env": env, "log": str(folder / "log"), "port": port}
        print(json.dumps(order), file=self._process.stdin, flush=True)
        started = next((line for line in self._process.stdout if line.startswith("started ")), None)
        assert started, "TokenSpeed could not be imported"
        return Server(int(started.split()[1]), folder, port, model)

    def close(self):
        self._process.kill()
        self._process.communicate()


class Server:
    def __init__(self, pid, folder, port, model):
        self.pid, self.folder, self.port, self.model = pid, folder, port, model
        self.bootstrap_port = port + 1

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        self.kill()
        if error is not None:
            print(f"--- {self.folder.name}\n{self.log()[-3000:]}")

    def call(self, name, **fields):
        until(self._is_up, "the server is up", PATIENCE_S)
        url = f"http://127.0.0.1:{self.port}/{name}"
        with _opener.open(url, json.dumps(fields).encode(), PATIENCE_S) as reply:
            answer = json.load(reply)
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]

    def counted(self, name, **labels):
        lines = re.findall(rf"^tokenspeed:pdfsm_{name}\{{(.*)\}} (.*)$", self.call("metrics"), re.M)
        return sum(
            float(value) for has, value in lines if all(f'{k}="{v}"' in has for k, v in labels.items())
        )

    def load(self):
        """For each rank: its blocks in use, and its requests."""
        return {tuple(map(int, each.read_text().split())) for each in self.folder.glob("active.*")}

    def is_idle(self):
        return self.load() == {(0, 0)}

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def _is_up(self):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                return True
        if not Path(f"/proc/{self.pid}").exists():
            raise RuntimeError(f"{self.folder.name} has stopped:\n{self.log()[-3000:]}")
        return False
