"""What cannot work is refused at the start, with its cure."""

import importlib.metadata
import importlib.util
import os

import pytest
import torch

import pdfsm
from pdfsm.transports.base import TransportError
from pdfsm.transports.nixl.options import Settings
from pdfsm.transports.setup import Setup
from tests.pools import attention

pytestmark = pytest.mark.nixl
MISTAKES = [
    ({"mood": "read"}, {}, "unknown field `mood`.*takes mode, devices"),
    ({"mode": "direct"}, {}, "Invalid enum value 'direct'"),
    ({"devices": "mlx9_9:1"}, {}, "devices names 'mlx9_9:1': use some of .*lo"),
    ({"devices": "lo"}, {"UCX_NET_DEVICES": "mlx9_9:1"}, "devices and UCX_NET_DEVICES name different"),
    ({"mode": "read", "shared_memory": False}, {}, "read over TCP crashes the sender"),
    ({"mode": "read"}, {"UCX_TLS": "^cma"}, "read over TCP crashes the sender"),
    ({"mode": "read"}, {"UCX_PROTO_EMULATION_ENABLE": "y"}, "UCX_PROTO_EMULATION_ENABLE is set"),
    ({"mode": "write"}, {"UCX_SHM_DEVICES": "all"}, "nothing stops a write through shared memory"),
    ({"backend_params": {"engine_config": "TLS=tcp"}}, {}, "pdfsm sets engine_config itself"),
]


def start(side, insecure=False, **options):
    side.start("KVReceiver", attention(), transport="nixl", transport_options=options, insecure=insecure)


def test_wrong_options_are_named(cluster):
    side = cluster.side()
    for options, variables, text in MISTAKES:
        side.run(lambda _, variables=variables: os.environ.update(variables))
        with pytest.raises(ValueError, match=text):
            start(side, **options)
        side.run(lambda _, variables=variables: [os.environ.pop(name) for name in variables])
    with pytest.raises(ValueError, match="beyond loopback, on its backend UXC"):
        start(side, backend="UXC")
    with pytest.raises(TransportError, match=r"no backend 'UXC': choose one of .*UCX"):
        start(side, insecure=True, backend="UXC")


@pytest.mark.parametrize(
    ("module", "function", "answer", "text"),
    [(importlib.util, "find_spec", None, "not installed"), (importlib.metadata, "version", "1.4.0", "1.4.0")],
    ids=["missing", "old"],
)
def test_a_missing_library_is_named_with_the_cure(cluster, module, function, answer, text):
    def hide(_):
        real = getattr(module, function)
        setattr(module, function, lambda name, *rest: answer if "nixl" in name else real(name, *rest))

    side = cluster.side()
    side.run(hide)
    with pytest.raises(ImportError, match=rf"NIXL.*{text}: pip install 'pdfsm\[nixl\]'"):
        start(side)


@pytest.mark.parametrize(
    ("options", "mode", "is_refused"),
    [
        ({}, "write", True),
        ({"ring": "device", "shared_memory": False}, "staged", True),
        ({"shared_memory": False}, "staged", False),
        ({}, "staged", False),
    ],
)
def test_gpu_memory_is_never_written_over_tcp(options, mode, is_refused):
    config = pdfsm.Config(transport="nixl", transport_options=options)
    settings = Settings(Setup(config, False, "127.0.0.1", torch.device("cuda:0"), [], None, None))
    assert ("crashes the receiver" in settings.why_unsafe(mode)) is is_refused
