"""A plugin that adds `--disaggregation-transfer-backend pdfsm` to SGLang. See `docs/sglang.md`."""

from pdfsm.hosts.sglang._plugin import register

__all__ = ["register"]
