"""Whether this machine can move bytes to another: Mooncake and RDMA. No engine is started."""

from __future__ import annotations

import importlib.util
import os
import re
import resource
import subprocess
from collections.abc import Iterator
from pathlib import Path

from pdfsm.doctor.findings import Finding, ok, problem, warning
from pdfsm.transport import mooncake_engine
from pdfsm.transport.base import TransportError

_LDD_TIMEOUT_S = 10.0


def check_mooncake() -> Iterator[Finding]:
    wheels = mooncake_engine.installed_wheels()
    listed = ", ".join(f"{name} {version}" for name, version in wheels.items())
    if not wheels and importlib.util.find_spec("mooncake") is None:
        extras = ", ".join(f"pdfsm[{extra}]" for extra in mooncake_engine.WHEELS.values())
        text = "no wheel is installed, so transfers work only within one machine"
        yield warning("mooncake", text, f"pip install one of {extras}")
        return
    if len(wheels) > 1:
        cure = f"pip uninstall {' '.join(wheels)}, and install one of them"
        yield problem("mooncake", f"{listed} have overwritten each other's files", cure)
    try:
        engine = mooncake_engine.load()
    except TransportError as error:
        text, _, cure = str(error).rpartition(": ")
        yield problem("mooncake", text, cure)
    else:
        cuda = "with" if getattr(engine, "SUPPORT_CUDA", False) else "without"
        yield ok("mooncake", f"{listed or 'a build from source'} loads, {cuda} CUDA support")
    yield from _check_libraries()


def _check_libraries() -> Iterator[Finding]:
    """The loader names only the first library that is missing, and `ldd` names all."""
    package = importlib.util.find_spec("mooncake")
    folders = (package and package.submodule_search_locations) or ()
    binaries = [str(path) for folder in folders for path in Path(folder).glob("engine*.so")]
    try:
        listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, timeout=_LDD_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return
    places = dict(re.findall(r"(\S+) => (not found|\S+)", listing.stdout))
    missing = [name for name, place in places.items() if place == "not found"]
    for name in missing:
        debian = mooncake_engine.DEBIAN_PACKAGES.get(name.partition(".")[0])
        cure = f"apt-get install {debian}" if debian else "install the wheel that fits this machine's CUDA"
        yield warning("libraries", f"{name} is not on the library path", cure)
    if places and not missing:
        yield ok("libraries", f"all {len(places)} that Mooncake links to are present")


def check_rdma(root: Path = Path("/")) -> Iterator[Finding]:
    devices = sorted((root / "sys/class/infiniband").glob("*"))
    if not devices:
        yield ok("rdma", "there is no device, so Mooncake takes TCP")
        return
    for device in devices:
        for port in sorted(device.glob("ports/*")):
            state, link, rate = (_read(port / name) for name in ("state", "link_layer", "rate"))
            text = f"{device.name} port {port.name} is {state.rpartition(' ')[2]}: {link}, {rate}"
            cure = "check its cable, switch and subnet manager, or leave it out of Config.rdma_device"
            yield ok("rdma", text) if state.endswith("ACTIVE") else warning("rdma", text, cure)
    if not any(os.access(path, os.R_OK | os.W_OK) for path in (root / "dev/infiniband").glob("uverbs*")):
        cure = "load the ib_uverbs module, and give a container --device=/dev/infiniband"
        yield warning("rdma", "this user can open no /dev/infiniband/uverbs*", cure)
    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit_bytes != resource.RLIM_INFINITY:
        cure = "ulimit -l unlimited, or give a container --ulimit memlock=-1"
        yield warning("rdma", f"at most {limit_bytes:,} bytes can be registered without CAP_IPC_LOCK", cure)
    if mooncake_engine.forces_tcp():
        yield warning("rdma", "MC_FORCE_TCP is set, so Mooncake cannot take RDMA", "unset MC_FORCE_TCP")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return "unknown"
