"""What is decided from a GPU's description, with a description in place of the GPU."""

from types import SimpleNamespace

import pytest
import torch

import pdfsm
from pdfsm.runtime.startup import LocalBuffers
from pdfsm.transports.setup import ring_bytes

CARD = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("settings", "card_gib", "link_gbps", "mib"),
    [({}, 80, 400, 476), ({}, 80, 25, 128), ({}, 24, 400, 192), ({"staging_bytes": 1 << 20}, 80, 400, 1)],
)
def test_the_default_ring_follows_the_link(monkeypatch, settings, card_gib, link_gbps, mib):
    card, config = SimpleNamespace(total_memory=card_gib << 30), pdfsm.Config(**settings)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert ring_bytes(config, CARD, link_gbps) == mib << 20
    assert ring_bytes(config, torch.device("cpu"), link_gbps) == config.staging_bytes


def test_a_rocm_build_of_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    cache = pdfsm.KVCache.from_layers([torch.zeros(2, 2, 1, 2)])
    pdfsm.KVReceiver(cache).close()  # Host memory is served.
    monkeypatch.setattr(pdfsm.KVReceiver, "_describe", lambda *_: LocalBuffers(CARD))
    for build in lambda: pdfsm.KVReceiver(cache), lambda: pdfsm.StepCounter(CARD):
        with pytest.raises(ValueError, match="ROCm build of torch"):
            build()
