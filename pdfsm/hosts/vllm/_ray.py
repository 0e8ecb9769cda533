"""Under Ray, a worker may run on another machine than the command that was given pdfsm's variables."""

from __future__ import annotations

import contextlib
import importlib
import sys

from pdfsm.engine.settings import variables


def carry_variables() -> None:
    """All reach the workers, but for a machine's own addresses. vLLM imports its connector before that."""
    with contextlib.suppress(ImportError):
        copied = importlib.import_module("vllm.ray.ray_env")
        copied.DEFAULT_ENV_VAR_PREFIXES.add("PDFSM_")
        copied.RAY_NON_CARRY_OVER_ENV_VARS.update(("PDFSM_HOST", "PDFSM_ADVERTISE_HOST"))


def node_address(settings: dict[str, object]) -> str | None:
    """In place of `VLLM_HOST_IP`, which vLLM keeps from them. Without a secret, they stay on loopback."""
    ray, given = sys.modules.get("ray"), variables() | settings
    if ray is None or not ray.is_initialized() or not (given.get("secret") or given.get("insecure")):
        return None
    return str(ray.util.get_node_ip_address())
