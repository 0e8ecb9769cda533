"""Counts what a process holds."""

from __future__ import annotations

import gc
import os
import re
from pathlib import Path

from pdfsm.transports.base import Connection, Registration


def held() -> dict[str, int]:
    gc.collect()
    kinds = [type(each) for each in gc.get_objects()]
    status, maps = (Path("/proc/self", name).read_text() for name in ("status", "maps"))
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "registrations": sum(Registration in kind.__mro__ for kind in kinds),
        "connections": sum(Connection in kind.__mro__ for kind in kinds),
        "shared mappings": len(re.findall(r"^\S+ ...s ", maps, re.MULTILINE)),
        # A network card's registrations pin their pages.
        "KiB of pinned memory": sum(map(int, re.findall(r"^Vm(?:Pin|Lck):\s*(\d+)", status, re.MULTILINE))),
    }
