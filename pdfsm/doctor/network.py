"""Whether this machine can use Mooncake. No engine is started."""

from __future__ import annotations

import importlib.util
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch

from pdfsm.doctor.findings import Finding, ok, problem, warning
from pdfsm.transports.base import TransportError
from pdfsm.transports.mooncake import engine as mooncake_engine

_LDD_TIMEOUT_S = 10.0


def check_mooncake() -> Iterator[Finding]:
    wheels = mooncake_engine.installed_wheels()
    listed = ", ".join(f"{name} {version}" for name, version in wheels.items())
    if not wheels and importlib.util.find_spec("mooncake") is None:
        extras = ", ".join(f"pdfsm[{extra}]" for extra in mooncake_engine.WHEELS.values())
        text = "no wheel is installed, so there is no RDMA, and bytes between machines go over tcp"
        yield warning("mooncake", text, f"pip install one of {extras}")
        return
    if len(wheels) > 1:
        cure = f"pip uninstall {' '.join(wheels)}, and install one of them"
        yield problem("mooncake", f"{listed} have overwritten each other's files", cure)
    try:
        mooncake_engine.load()
    except TransportError as error:
        text, _, cure = str(error).rpartition(": ")
        yield problem("mooncake", text, cure)
    else:
        cuda = "with" if mooncake_engine.supports_cuda() else "without"
        yield ok("mooncake", f"{listed or 'a build from source'} loads, {cuda} CUDA support")
        if torch.cuda.is_available() and cuda == "without":
            text = "this build cannot register a GPU cache, so it is always staged through host memory"
            extra = f"cuda{(torch.version.cuda or '12').partition('.')[0]}"
            yield warning("mooncake", text, f"uninstall it, and pip install pdfsm[{extra}]")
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
