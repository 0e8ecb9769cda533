import importlib.util
import os
import signal
import threading

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.cluster import Cluster

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A shell's background jobs ignore Ctrl-C, and the processes that tests interrupt would inherit that.
if (
    signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    and threading.current_thread() is threading.main_thread()
):
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
# An example that takes this long has hung.
settings.register_profile("fuzz", settings.get_profile("seeded"), derandomize=False, deadline=20_000)
settings.load_profile("seeded")

# Config fields for each way that bytes can travel between CPU caches.
PATHS = {
    "local": {"transport": "local"},
    "staged": {"transport": "mooncake"},
    "direct": {"transport": "mooncake", "mooncake_path": "direct"},
    "tcp_staged": {"transport": "tcp", "transport_options": {"path": "staged"}},
    "tcp_direct": {"transport": "tcp", "transport_options": {"path": "direct"}},
}


def path_name(config):
    """As `transports()` gives it."""
    name = next(name for name, each in PATHS.items() if each == config)
    return "shared_memory" if name == "local" else name


def skip_or_fail(need, why):
    """Skips, unless TEST_REQUIRE lists `need`, as it does in CI."""
    if need in os.environ.get("TEST_REQUIRE", "").split(","):
        pytest.fail(f"{need} is required, but {why}")
    pytest.skip(why)


def pytest_runtest_setup(item):
    if item.get_closest_marker("mooncake"):
        from pdfsm.transports import base
        from pdfsm.transports.mooncake import engine as mooncake_engine

        try:
            mooncake_engine.load()
        except base.TransportError as error:
            skip_or_fail("mooncake", str(error))
    # Only the ranks load it, since UCX takes over signals and mmap in its process.
    if item.get_closest_marker("nixl") and not any(map(importlib.util.find_spec, ("nixl_cu12", "nixl_cu13"))):
        skip_or_fail("nixl", "NIXL is not installed")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        skip_or_fail("gpu", "there is no CUDA device")


def path_params(*names):
    return [
        pytest.param(PATHS[name], id=name, marks=[pytest.mark.mooncake] * (name in ("staged", "direct")))
        for name in names
    ]


@pytest.fixture(params=path_params("local", "staged", "direct"))
def path(request):
    return request.param


@pytest.fixture(params=path_params("local", "staged"))
def transport(request):
    return request.param


@pytest.fixture
def cluster():
    with Cluster() as started:
        yield started
