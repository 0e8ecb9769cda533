"""KV cache and embedding transfer for disaggregated LLM serving.

The names in `__all__`, `pdfsm.dcp`, `pdfsm.hosts` and `pdfsm.transports` are public. All else is private.
"""

import importlib
from typing import TYPE_CHECKING

from pdfsm._config import Config
from pdfsm._events import (
    LATER,
    BootstrapInfo,
    Bootstrapped,
    EmbeddingsReady,
    Event,
    Failed,
    FailureReason,
    FirstToken,
    RemotePrefillDone,
    Succeeded,
    UserEvent,
)
from pdfsm._request_view import RequestView

if TYPE_CHECKING:
    from pdfsm.embedding.endpoints import EmbeddingItem, EmbeddingReceiver, EmbeddingSender
    from pdfsm.kv.cache import Buffer, BufferGroup, KVCache
    from pdfsm.kv.endpoints import KVReceiver, KVSender
    from pdfsm.kv.host_receiver import HostReceiver
    from pdfsm.kv.metadata import MetadataBuffers
    from pdfsm.kv.steps import ForwardStep, StepCounter
    from pdfsm.kv.tables import OwnedPages
    from pdfsm.net.bootstrap_server import BootstrapServer
    from pdfsm.observe.story import Story
    from pdfsm.runtime.endpoint import Stats, TransportChoice

# Loaded on first use, so that the command line starts without torch.
_LAZY = {
    "embedding.endpoints": ("EmbeddingItem", "EmbeddingReceiver", "EmbeddingSender"),
    "kv.cache": ("Buffer", "BufferGroup", "KVCache"),
    "kv.endpoints": ("KVReceiver", "KVSender"),
    "kv.host_receiver": ("HostReceiver",),
    "kv.metadata": ("MetadataBuffers",),
    "kv.steps": ("ForwardStep", "StepCounter"),
    "kv.tables": ("OwnedPages",),
    "net.bootstrap_server": ("BootstrapServer",),
    "runtime.endpoint": ("Stats", "TransportChoice"),
    "observe.story": ("Story",),
}

__all__ = [
    "LATER",
    "BootstrapInfo",
    "BootstrapServer",
    "Bootstrapped",
    "Buffer",
    "BufferGroup",
    "Config",
    "EmbeddingItem",
    "EmbeddingReceiver",
    "EmbeddingSender",
    "EmbeddingsReady",
    "Event",
    "Failed",
    "FailureReason",
    "FirstToken",
    "ForwardStep",
    "HostReceiver",
    "KVCache",
    "KVReceiver",
    "KVSender",
    "MetadataBuffers",
    "OwnedPages",
    "RemotePrefillDone",
    "RequestView",
    "Stats",
    "StepCounter",
    "Story",
    "Succeeded",
    "TransportChoice",
    "UserEvent",
]


def __getattr__(name: str) -> object:
    for module, names in _LAZY.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
