"""Which cards, and which path. These need no guest."""

import os
import types
import warnings

import pytest
import torch

import pdfsm
from pdfsm.doctor import rdma
from pdfsm.protocol.link import handshake
from pdfsm.transports import rdma_cards
from pdfsm.transports.base import TransportError
from pdfsm.transports.mooncake import engine as mooncake_engine
from pdfsm.transports.mooncake import native as mooncake_native
from pdfsm.transports.mooncake import paths as mooncake
from pdfsm.wire.messages import PeerInfo
from tests.access.machines import as_another_machine
from tests.cluster import transfer
from tests.ops.probes import keep_log, logged
from tests.pools import attention
from tests.rdma.sysfs import NO_GID, add_card, add_pci_device, write

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
SHAPE = attention()


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(rdma_cards, "ROOT", tmp_path)
    return tmp_path


def machine(cluster, root):
    side = cluster.side()
    side.run(lambda host: setattr(rdma_cards, "ROOT", root))
    return side


@pytest.mark.parametrize(
    ("gpu", "numa_node", "nearest"),
    [
        ("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:02.0/0000:1f:00.0", 0, ["same_switch"]),
        ("pci0000:10/0000:10:03.0/0000:1f:00.0", 0, ["same_root", "same_switch"]),
        ("pci0000:20/0000:20:01.0/0000:1f:00.0", 1, ["other_socket"]),
    ],
)
def test_auto_takes_the_fast_usable_cards_nearest_the_gpu(root, monkeypatch, gpu, numa_node, nearest):
    switch = "pci0000:10/0000:10:01.0/0000:11:00.0"
    add_card(root, "same_switch", f"{switch}/0000:12:01.0/0000:13:00.0")
    add_card(root, "management", f"{switch}/0000:12:03.0/0000:14:00.0", rate=25)
    add_card(root, "down", f"{switch}/0000:12:04.0/0000:15:00.0", state="1: DOWN")
    add_card(root, "same_root", "pci0000:10/0000:10:02.0/0000:16:00.0")
    add_card(root, "other_socket", "pci0000:80/0000:80:01.0/0000:81:00.0", numa_node=1)
    add_pci_device(root, gpu, numa_node)
    properties = types.SimpleNamespace(pci_domain_id=0, pci_bus_id=0x1F, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert rdma_cards.choose("auto", GPU) == nearest
    assert rdma_cards.choose("auto", CPU) == ["other_socket", "same_root", "same_switch"]
    assert rdma_cards.choose("management, same_root", GPU) == ["management", "same_root"]


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ({"verbs": False}, "no device node: run `modprobe ib_uverbs`"),
        ({"node": False}, "lacks its device node .*uverbs0: give the container"),
        ({"state": "2: INIT"}, "port 1 INIT: check its cable"),
        ({"gid": NO_GID}, "no GID: give its network interface an address"),
    ],
)
@pytest.mark.parametrize("setting", ["mlx5_0", "auto"])
def test_a_card_that_cannot_be_used_is_refused_with_the_cure(cluster, root, fault, text, setting):
    add_card(root, "mlx5_0", **fault)
    with pytest.raises(ValueError, match=f"mlx5_0.*{text}"):
        machine(cluster, root).start("KVReceiver", SHAPE, rdma_device=setting)


def test_settings_that_name_no_card(root, monkeypatch):
    with pytest.raises(ValueError, match="no RDMA card is usable: sysfs lists none"):
        rdma_cards.choose("auto", CPU)
    add_card(root, "mlx5_0")
    monkeypatch.setenv("MC_GID_INDEX", "0")
    with pytest.raises(ValueError, match="no GID at index 0"):
        rdma_cards.choose("mlx5_0", CPU)
    for bad in "", 0, ["mlx5_0"]:
        with pytest.raises(ValueError, match="rdma_device must be None, 'auto' or names"):
            pdfsm.Config(rdma_device=bad)


@pytest.mark.mooncake
def test_mooncake_is_not_left_to_take_tcp(cluster, root):
    """libibverbs reads the real sysfs, and so does not find this card."""
    add_card(root, "made_up")
    side = machine(cluster, root)
    for kind in "KVSender", "KVReceiver":
        with pytest.raises(TransportError, match="Mooncake cannot use all of rdma_device 'made_up'"):
            side.start(kind, SHAPE, rdma_device="auto")
    side.run(lambda host: os.environ.update(MC_FORCE_TCP="1"))
    with pytest.raises(ValueError, match="MC_FORCE_TCP would keep Mooncake from RDMA"):
        side.start("KVSender", SHAPE, rdma_device="auto")


@pytest.mark.mooncake
@pytest.mark.parametrize("versions", [["0.3.15"], [], ["0.3.14", "0.3.14"]], ids=["later", "source", "mixed"])
def test_private_symbols_are_used_only_on_tested_builds(tmp_path, monkeypatch, caplog, versions):
    def calls():
        return mooncake_native.bind.__wrapped__(module, tuple(mooncake_engine.WHEELS))

    module = mooncake_engine.load()
    assert os.uname().machine != "x86_64" or (calls().runs_per_batch > 1 and not caplog.records)
    for name, version in zip(mooncake_engine.WHEELS, versions, strict=False):
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        write(folder / "METADATA", f"Name: {name}\nVersion: {version}")
    monkeypatch.syspath_prepend(tmp_path)
    module = types.SimpleNamespace(__file__=str(tmp_path / "mooncake/engine.so"))  # Opening it would raise.
    assert type(calls()) is mooncake_native.Calls
    assert f"not tested with Mooncake {' over '.join(versions) or 'from source'}" in caplog.text


def add_efa(root, name):
    add_card(root, name, f"pci0000:10/{name}")
    write(root / "sys/class/infiniband" / name / "node_type", "7: unspecified")


def test_efa_cards_are_passed_over_for_tcp_and_both_log_and_doctor_say_so(cluster, root):
    add_efa(root, "rdmap16s27")
    sides = machine(cluster, root), machine(cluster, root)
    for side, kind in zip(sides, ("KVSender", "KVReceiver"), strict=True):
        side.run(keep_log)
        side.run(as_another_machine)
        side.start(kind, SHAPE, rdma_device="auto")
    transfer(*sides)
    for side in sides:
        (choice,) = side.transports()[0].values()
        assert (choice.name, choice.carrier) == ("tcp", "TCP") and "of the kind EFA" in choice.why
        assert "go over TCP, as this machine's cards are of the kind EFA" in logged(side, "WARNING")[0]
    assert "rdmap16s27 is of the kind EFA" in next(rdma.check_rdma(root)).text
    with pytest.raises(ValueError, match=r"'rdmap16s27' is a card of the kind EFA.*uses tcp"):
        rdma_cards.choose_connected("rdmap16s27", CPU)
    add_card(root, "mlx5_0", rate=100)
    assert rdma_cards.choose_connected("auto", CPU) == (["mlx5_0"], "")


@pytest.mark.mooncake
@pytest.mark.parametrize(("state", "count"), [("4: ACTIVE", 1), ("1: DOWN", 0)])
def test_tcp_beside_a_usable_card_warns_once(cluster, root, state, count):
    def start_two(host):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for kind in "KVSender", "KVReceiver":
                host.start(kind, SHAPE, {"transport": "mooncake", "port": 0}, {})
        return sum("uses TCP" in str(each.message) and "mlx5_0" in str(each.message) for each in caught)

    add_card(root, "mlx5_0", state=state)
    assert machine(cluster, root).run(start_two) == [count]


@pytest.mark.mooncake
def test_over_tcp_even_long_runs_are_staged_and_transports_says_tcp(cluster):
    shape = attention(layers=1, page_size=512, pages=4, heads=8, dim=128)
    sides = cluster.sender(shape, transport="mooncake"), cluster.receiver(shape, transport="mooncake")
    transfer(*sides, num_tokens=600, pages=4)
    for side in sides:
        (choice,) = side.transports()[0].values()
        assert (choice.name, choice.path, choice.carrier) == ("mooncake", "staged", "TCP")
        assert "TCP" in choice.why


def test_two_sides_with_different_carriers_are_told_the_difference():
    def info(caps):
        return PeerInfo(1, 0, 1, ("127.0.0.1", 1), (caps,), 4096)

    detail = handshake.conclude(info(mooncake._RDMA), info(mooncake._TCP)).refusal.detail
    assert "the sender uses RDMA and the receiver TCP: set rdma_device on both sides or on neither" in detail
