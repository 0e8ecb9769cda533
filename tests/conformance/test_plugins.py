"""How a transport of another package is named, found and checked."""

import copy
import pickle
import re
import sys
import types

import attrs
import numpy as np
import pytest
import torch

import pdfsm
from pdfsm import transports
from pdfsm.layout.plan import Rect, Side
from tests.conformance.conftest import ROOT, list_transports


class Idle(transports.Transport):
    def __init__(self, path="direct", mode="write", name="mine", max_in_flight=1, reason=""):
        self.caps = transports.Caps(name, path, mode, 1 << 20, max_in_flight, unavailable_reason=reason)
        self.closed = False

    def register(self):
        raise transports.TransportError("no card")

    def connect(self, descriptor):
        raise transports.TransportError("no card")

    def close(self):
        self.closed = True


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    list_transports(tmp_path, "my_package", mine="my_module:paths", lost="no_such_module:paths")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "my_module", module := types.ModuleType("my_module"))
    return module


def start(transport, kind=pdfsm.KVSender, **fields):
    cache = pdfsm.KVCache.from_layers([torch.zeros(4, 16, 2, 8)])
    return kind(cache, pdfsm.Config(transport=transport, port=0, **fields))


def test_config_keeps_its_own_frozen_copy_of_the_options(plugin):
    options = {"cards": ["a", "b"], "password": "hunter2"}
    config = pdfsm.Config(transport="mine", transport_options=options)
    options.clear()
    assert config.transport_options == {"cards": ["a", "b"], "password": "hunter2"}
    with pytest.raises(TypeError):
        config.transport_options["cards"] = []
    assert len({config, pickle.loads(pickle.dumps(config)), copy.deepcopy(config), attrs.evolve(config)}) == 1
    assert config != attrs.evolve(config, transport_options={})
    assert "hunter2" not in repr(config)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"transport": "pigeon"}, "one of auto, tcp, mooncake, local, nixl, lost, mine, not 'pigeon'"),
        ({"transport": None}, "not None"),
        ({"transport": "mine", "transport_options": "a=1"}, "must be a mapping"),
        ({"transport": "mine", "transport_options": {1: 2}}, "keys are strings"),
        (
            {"transport": "local", "transport_options": {"depth": 2}},
            "'local' takes no transport_options, but got depth",
        ),
    ],
)
def test_config_refuses(plugin, fields, text):
    with pytest.raises(ValueError, match=text):
        pdfsm.Config(**fields)


def test_a_plugin_that_cannot_be_imported_is_named(plugin):
    with pytest.raises(ImportError, match=r"'lost' \(no_such_module:paths, of my_package\).*Install what"):
        start("lost")


def test_two_packages_cannot_share_a_name(plugin, tmp_path):
    list_transports(tmp_path, "rival", mine="rival:paths")
    with pytest.raises(ImportError, match=r"(my_package and rival|rival and my_package) each offer"):
        start("mine")


@pytest.mark.parametrize(
    ("paths", "text"),
    [
        (None, "returned None: return a list"),
        ([], r"returned \[\]: return a list"),
        (Idle(), "return a list"),
        ([Idle(), "tcp"], "returned 'tcp' as a path: subclass Transport"),
        ([Idle(), Idle(mode="read")], "two paths named 'direct'"),
        ([Idle(mode="push")], "unknown mode 'push': use one of write, staged, read"),
        ([Idle(name="other")], "calls itself 'other': set Caps.transport to 'mine'"),
        ([Idle(max_in_flight=0)], "invalid .* positive integers"),
        ([Idle(reason="no card")], "or else as Caps with an unavailable_reason"),
        ([Idle().caps], "or else as Caps with an unavailable_reason"),
    ],
)
def test_nonsense_is_refused_with_the_name_and_the_cure(plugin, paths, text):
    plugin.paths = lambda setup: paths
    with pytest.raises(TypeError, match=rf"'mine' \(my_module:paths, of my_package\) .*{text}"):
        start("mine")
    assert all(each.closed for each in np.ravel(paths) if isinstance(each, Idle))


def test_an_entry_point_must_name_a_function(plugin):
    plugin.paths = [Idle()]
    with pytest.raises(TypeError, match=r"'mine' .* is not callable"):
        start("mine")


def test_a_plugin_gets_its_options_and_its_error_names_it(plugin):
    plugin.paths = lambda setup: int(setup.config.transport_options["depth"])
    with pytest.raises(ValueError, match=r"(?s)'deep'.*raised by transport 'mine'"):
        start("mine", transport_options={"depth": "deep"})


def test_a_plugin_without_a_usable_path_fails_the_constructor(plugin):
    plugin.paths = lambda setup: [Idle(reason="there is no card").caps]
    with pytest.raises(ValueError, match="'mine' has no path to offer: not direct, as there is no card"):
        start("mine")


def test_all_paths_are_closed_if_one_cannot_register(plugin):
    paths = [Idle(), Idle("spare")]
    plugin.paths = lambda setup: paths
    with pytest.raises(transports.TransportError, match="no card"):
        start("mine", pdfsm.KVReceiver)
    assert [each.closed for each in paths] == [True, True]


def test_embeddings_take_only_staged_paths(plugin):
    plugin.paths = lambda setup: [Idle()]
    with pytest.raises(ValueError, match="not direct, as embeddings have no pool"):
        pdfsm.EmbeddingSender(pdfsm.Config(transport="mine", port=0))


def test_staging_needs_a_transport_that_writes(plugin):
    plugin.paths = lambda setup: [transports.staged(setup, lambda ring: Idle(mode="read"))]
    with pytest.raises(ValueError, match="mode 'write', not 'read'"):
        start("mine")


def test_sides_with_different_transports_name_both(plugin):
    plugin.paths = lambda setup: [Idle()]
    with start("mine") as sender, start("local", pdfsm.KVReceiver) as receiver:
        sender.register("r", 1)
        receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", sender.port, 1))
        receiver.receive("r", [0], 16)
        endings = {}
        while len(endings) < 2:
            for each in (sender, receiver):
                each.wait(0.01)
                for event in each.poll():
                    if isinstance(event, pdfsm.Failed):
                        endings[each] = event
    for event in endings.values():
        assert event.reason is pdfsm.FailureReason.TRANSPORT_ERROR
        assert "the sender offers 'mine', and the receiver 'local'" in event.detail


def test_runs_merges_neighbours():
    source = Side(np.array([1000, 2000]), np.array([0, 8, 64]), ())
    destination = Side(np.array([5000, 6000]), np.array([16, 24, 32]), ())
    assert transports.runs([Rect(source, destination, (), 8)]).tolist() == [
        [1000, 5016, 16],
        [1064, 5032, 8],
        [2000, 6016, 16],
        [2064, 6032, 8],
    ]


def test_the_page_describes_every_public_name_and_check():
    from pdfsm.conformance.suite import CHECKS

    page = (ROOT / "docs" / "custom_transports.md").read_text()
    assert [name for name in [*transports.__all__, *CHECKS] if not re.search(rf"`{name}\b", page)] == []
