"""Whether two processes on this machine can share host and device memory. Each check starts a second one."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from pdfsm.doctor.findings import Finding, ok, problem, warning
from pdfsm.kernels.device_copy import triton_error
from pdfsm.transports.base import TransportError
from pdfsm.transports.ipc_handles import ExportedMemory, IpcUnavailable
from pdfsm.transports.memory import SharedFile
from pdfsm.transports.sharing import reach

_CHILD_TIMEOUT_S = 120.0
_PROBE_BYTES = 4096
_OPEN_SHARED = "import sys; from pdfsm.transports.sharing import fetch; next(fetch(sys.stdin.read(), 1, 10))"
_IMPORT_CUDA = (
    "import sys, torch; from pdfsm.transports.ipc_handles import ImportedMemory;"
    "ImportedMemory(sys.stdin.buffer.read(), torch.device('cuda', 0), 10).close()"
)


def check_shared_memory() -> Iterator[Finding]:
    try:
        with contextlib.closing(SharedFile(_PROBE_BYTES)) as file:
            obstacle = _try_in_child(_OPEN_SHARED, file.name.encode())
    except (OSError, TransportError) as error:
        obstacle = str(error)
    if obstacle:
        cure = "mount /proc and allow memfd_create and Unix sockets, or set transport='tcp'"
        yield problem("shared memory", f"it cannot be shared with a second process: {obstacle}", cure)
    else:
        yield ok("shared memory", f"works between processes that report the same machine: {reach()}")


def check_cuda() -> Iterator[Finding]:
    build = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        if Path("/dev/nvidiactl").exists():
            cure = "install a build of torch for this driver's CUDA, and check CUDA_VISIBLE_DEVICES"
            yield warning("cuda", f"there is an NVIDIA driver, but {build} sees no device", cure)
        else:
            yield ok("cuda", f"{build} sees no device, so caches are in host memory")
        return
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    yield ok(
        "cuda", f"{build} sees " + ", ".join(f"{cards.count(name)} x {name}" for name in sorted({*cards}))
    )
    try:
        probe = torch.zeros(_PROBE_BYTES, dtype=torch.uint8, device="cuda:0")
        with contextlib.closing(ExportedMemory(probe.device, [(probe.data_ptr(), probe.nbytes)])) as exported:
            obstacle = _try_in_child(_IMPORT_CUDA, exported.handles)
    except (IpcUnavailable, RuntimeError) as error:
        obstacle = str(error)
    if obstacle:
        cure = "use torch's own allocator, and give containers --ipc=host"
        yield warning("cuda ipc", f"transfers within this machine go through host memory: {obstacle}", cure)
    else:
        yield ok("cuda ipc", "a second process mapped memory of card 0")
    try:
        obstacle = triton_error(torch.device("cuda", 0))
    except RuntimeError as error:
        obstacle = str(error)
    if obstacle:
        cure = "install triton, a C compiler and Python's headers, and let TRITON_CACHE_DIR be writable"
        yield warning("triton", f"copies on the GPU use torch, which is slower: {obstacle}", cure)


def _try_in_child(code: str, given: bytes) -> str:
    """The last line of its error, or nothing."""
    try:
        command = [sys.executable, "-P", "-c", code]
        child = subprocess.run(command, input=given, capture_output=True, timeout=_CHILD_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"the second process hung for {_CHILD_TIMEOUT_S:g} s"
    if child.returncode == 0:
        return ""
    return child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {child.returncode}"
