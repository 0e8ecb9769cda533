"""What other users, and whoever reaches Mooncake's ports, can get at."""

import contextlib
import os
import stat
import threading
from pathlib import Path

import pytest

from pdfsm.transports.base import TransportError
from pdfsm.transports.memory import SharedFile, map_shared
from pdfsm.transports.mooncake import engine as mooncake_engine
from tests.access import machines
from tests.cluster import transfer, until
from tests.conftest import PATHS
from tests.faults import planted
from tests.pools import attention

SHAPE = attention()
STAGING_BYTES = 1 << 20


def open_files(side):
    """What each descriptor of the side's ranks stands for, by its link under /proc."""
    files = {}
    for rank in side.ranks:
        for link in Path(f"/proc/{rank.process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                files[link] = os.readlink(link)
    return files


def shared_mappings(side):
    rows = [
        row.split(None, 5)
        for rank in side.ranks
        for row in Path(f"/proc/{rank.process.pid}/maps").read_text().splitlines()
    ]
    return {row[5] for row in rows if row[1].endswith("s") and len(row) > 5}


def test_shared_memory_is_private_and_has_no_name_to_outlive_its_processes(cluster):
    sender, receiver = cluster.side(2), cluster.side(2)
    before = shared_mappings(sender) | shared_mappings(receiver)
    transfer(
        sender.start("KVSender", SHAPE, transport="local"),
        receiver.start("KVReceiver", SHAPE, transport="local"),
    )
    shared = (shared_mappings(sender) | shared_mappings(receiver)) - before
    assert len(shared) == 4, "two rings and two doorbells"
    assert all(name.startswith("/memfd:pdfsm-") for name in shared)
    for link, name in (open_files(sender) | open_files(receiver)).items():
        if name in shared:
            assert (stat.S_IMODE(link.stat().st_mode), link.stat().st_nlink) == (0o600, 0)
    theirs = shared_mappings(receiver) - before
    assert theirs & shared_mappings(sender)
    receiver.kill()
    until(lambda: theirs.isdisjoint(shared_mappings(sender) | set(open_files(sender).values())))


def test_two_containers_of_a_pod_share_memory(cluster):
    sender, receiver = (
        cluster.sender(SHAPE),
        machines.in_a_container(cluster.side()).start("KVReceiver", SHAPE),
    )
    assert receiver.run(lambda _: os.getpid()) == [1]
    transfer(sender, receiver)
    assert [each.path for each in receiver.transports()[0].values()] == ["shared_memory"]


@machines.as_root
def test_another_user_cannot_map_the_ring(cluster):
    sender, receiver = cluster.sender(SHAPE, transport="local"), cluster.receiver(SHAPE, transport="local")
    transfer(sender, receiver)
    ((ring,),) = receiver.run(planted.registrations)
    other = cluster.side()
    assert other.run(lambda host: _refusal(ring.descriptor.name, ring.size_bytes, 60)) == [""]
    other.run(lambda host: os.setuid(65534))
    assert "not answered" in other.run(lambda host: _refusal(ring.descriptor.name, ring.size_bytes))[0]


def test_only_whoever_has_the_whole_name_maps_a_ring():
    ring = SharedFile(4096)
    address, password, proof = ring.name.split("/")
    assert "has not answered" in _refusal(f"{address}/{password[::-1]}/{proof}", 4096)
    assert "in its place" in _refusal(f"{address}/{password}/{proof[::-1]}", 4096, 60)
    assert all(_refusal(name, 4096) for name in ("", f"{address}/{password}/", "/etc/passwd"))
    assert _refusal(ring.name, 8192, 60) and not _refusal(ring.name, 4096, 60)
    ring.close()
    assert "has been closed" in _refusal(ring.name, 4096)


def test_a_frozen_owner_is_waited_for_only_as_long_as_it_lives(cluster):
    receiver = cluster.receiver(SHAPE, transport="local")
    transfer(cluster.sender(SHAPE, transport="local"), receiver)
    ((ring,),) = receiver.run(planted.registrations)
    receiver.freeze()
    threads = list(Path(f"/proc/{receiver.ranks[0].process.pid}/task").glob("*/status"))
    until(lambda: all("(stopped)" in each.read_text() for each in threads))
    threading.Timer(0.3, receiver.kill).start()
    with pytest.raises(TransportError, match="has been closed"):
        map_shared(ring.descriptor.name, ring.size_bytes, 3600)


def _refusal(name, size_bytes, timeout_s=0.3):
    try:
        map_shared(name, size_bytes, timeout_s)
    except TransportError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("kind", ["KVSender", "KVReceiver"])
def test_the_local_transport_listens_on_the_given_host_alone(cluster, kind):
    side = cluster.side().start(kind, SHAPE, transport="local")
    sockets = set(open_files(side).values())

    def listening(table, inode, is_listening):
        rows = [row.split() for row in Path(f"/proc/net/{table}").read_text().splitlines()[1:]]
        return [row for row in rows if f"socket:[{row[inode]}]" in sockets and is_listening(row)]

    hosts = {
        row[1].partition(":")[0]
        for table in ("tcp", "tcp6")
        for row in listening(table, 9, lambda row: row[3] == "0A")
    }
    assert hosts == {"0100007F"}
    named = [row[7][:7] for row in listening("unix", 6, lambda row: len(row) > 7)]
    assert named == ["@pdfsm-"] * (kind == "KVReceiver")  # It hands out the ring.


def note_registrations(host):
    real, host.registered = mooncake_engine.Engine.register, []
    mooncake_engine.Engine.register = lambda engine, ranges: (
        host.registered.extend(ranges) or real(engine, ranges)
    )


@pytest.mark.mooncake
@pytest.mark.parametrize("name", ["staged", "direct"])
def test_mooncake_exposes_no_more_than_the_path_needs(cluster, name):
    def can_write_the_cache(host):
        engine, data = mooncake_engine.Engine(mooncake_engine.Site(), None), host.pool.bytes["layer0.k"]
        code = engine.native.transfer_sync_write(info.descriptor.name, data.data_ptr(), cache[0][0], 64)
        engine.destroy()
        return code == 0

    sender, receiver = cluster.side(), cluster.side()
    for side, kind in ((sender, "KVSender"), (receiver, "KVReceiver")):
        side.run(note_registrations)
        side.start(kind, SHAPE, staging_bytes=STAGING_BYTES, **PATHS[name])
    transfer(sender, receiver)
    ((info,),) = receiver.run(planted.registrations)
    (cache,) = receiver.run(
        lambda host: sorted((each.data_ptr(), each.numel()) for each in host.pool.bytes.values())
    )
    assert sender.run(lambda host: host.registered) == [[]]
    assert receiver.run(lambda host: sorted(host.registered)) == [
        cache if name == "direct" else [(info.descriptor.addresses[0], STAGING_BYTES)]
    ]
    assert sender.run(can_write_the_cache) == [name == "direct"]
    assert name == "direct" or receiver.is_intact()
