"""Another machine and another user, against our own endpoints."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest
import torch

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm import _ports
from pdfsm.access import owners
from pdfsm.access.policy import Access
from pdfsm.net.reachability import knock
from pdfsm.transports.mooncake import ports as mooncake_ports
from tests.access import machines
from tests.access.loopback import await_dropped, http_request
from tests.access.machines import FAR, NEAR, NEAR_TOO, as_another_user, as_root, connects, listening
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.ops.probes import break_a_thread, get, ports
from tests.pools import attention

SHAPE = attention()
SECRET = "correct horse"
MOONCAKE = {"transport": "mooncake"}
NIXL = {"transport": "nixl", "transport_options": {"shared_memory": False}}
TRANSPORTS = [
    pytest.param({}, id="auto"),
    pytest.param(MOONCAKE, id="mooncake", marks=pytest.mark.mooncake),
    pytest.param(MOONCAKE | {"mooncake_path": "direct"}, id="direct", marks=pytest.mark.mooncake),
    pytest.param(NIXL, id="nixl", marks=pytest.mark.nixl),
]


def container(cluster, pod):
    side = machines.join(cluster.side(), pod)
    side.run(machines.as_another_machine)
    return side


@pytest.mark.parametrize("config", TRANSPORTS)
@pytest.mark.parametrize(("host", "elsewhere"), [("127.0.0.1", NEAR), (NEAR, NEAR_TOO)])
def test_nothing_listens_beyond_host(cluster, config, host, elsewhere):
    near, far = machines.two_machines(cluster)
    config = config | {"host": host, "insecure": host == NEAR, "metrics_port": 0}
    sides = [container(cluster, near).start(kind, SHAPE, **config) for kind in ("KVSender", "KVReceiver")]
    transfer(*sides)
    found = set().union(*(side.run(listening)[0] for side in sides))
    assert {ip for ip, _ in found} == {host} and len(found) >= 6
    assert far.run(lambda _: [port for _, port in found if connects((elsewhere, port))]) == [[]]
    assert (far if host == NEAR else near).run(lambda _: all(map(connects, found))) == [True]


@pytest.mark.mooncake
def test_where_its_listeners_cannot_be_exchanged_mooncake_is_tied_to_loopback(cluster):
    def in_a_sandbox(_):
        def hidden(*_):
            raise FileNotFoundError

        mooncake_ports._find_watch = hidden

    near, far = machines.two_machines(cluster)
    sides = near, container(cluster, near)
    for side, kind in zip(sides, ("KVSender", "KVReceiver"), strict=True):
        side.run(in_a_sandbox)
        side.start(kind, SHAPE, **MOONCAKE)
    transfer(*sides)
    found = [port for side in sides for ip, port in side.run(listening)[0] if ip != "127.0.0.1"]
    assert len(found) == 4 and far.run(lambda _: any(connects((NEAR, port)) for port in found)) == [False]


@pytest.mark.parametrize("kinds", [("KVSender", "KVReceiver"), ("EmbeddingSender", "EmbeddingReceiver")])
def test_auto_starts_no_mooncake_engine_between_two_containers_of_a_pod(cluster, kinds):
    sides = cluster.side(), cluster.side()
    for side, kind in zip(sides, kinds, strict=True):
        side.run(machines.as_another_machine)
        side.run(lambda _: vars(pdfsm.transports.mooncake.paths).update(Engine=None))
        side.start(kind, SHAPE if kind.startswith("KV") else None)
    if kinds[0] == "KVSender":
        transfer(*sides)
    else:
        sides[0].register("r", 1)
        sides[0].send("r", torch.ones(4, 8))
        sides[1].register("r", [pdfsm.EmbeddingItem(sides[0].info(1), 4, 8, torch.float32)])
        assert torch.equal(endings("r", *sides)[1].embeddings[0], torch.ones(4, 8))
    (choice,) = sides[1].transports()[0].values()
    assert choice.name == "tcp" and "NoneType" not in choice.why


def test_between_machines_a_secret_decides_who_is_served(cluster):
    near, far = machines.two_machines(cluster)
    sender = near.start("KVSender", SHAPE, host="0.0.0.0", advertise_host=NEAR, secret=SECRET)
    for config in {"secret": "another"}, {"insecure": True}, {"host": "127.0.0.1"}:
        stranger = container(cluster, far).start("KVReceiver", SHAPE, **{"host": FAR} | config)
        stranger.register("r", sender.info(1))
        (ending,) = endings("r", stranger)
        assert ending.reason is Reason.BOOTSTRAP_REFUSED and "Config.secret" in ending.detail
    assert "it is on another machine" in ending.detail
    transfer(sender, far.start("KVReceiver", SHAPE, host=FAR, secret=SECRET))
    assert [each.name for each in far.transports()[0].values()] == ["tcp"]
    assert not any(side.run(lambda _: "mooncake.engine" in sys.modules)[0] for side in (near, far))


@pytest.mark.parametrize("config", TRANSPORTS[1:])
def test_a_path_that_cannot_authenticate_needs_insecure_beyond_loopback(cluster, config):
    sides = machines.two_machines(cluster)
    for side, kind, host in zip(sides, ("KVSender", "KVReceiver"), (NEAR, FAR), strict=True):
        with pytest.raises(ValueError, match=r"cannot check a secret.*transport='auto'.*PDFSM_INSECURE=1"):
            side.start(kind, SHAPE, host=host, secret=SECRET, **config)
        assert side.run(listening) == [set()]
        side.start(kind, SHAPE, host=host, secret=SECRET, insecure=True, **config)
    transfer(*sides)


def test_nixl_on_another_interface_is_beyond_loopback_too(cluster):
    near, _ = machines.two_machines(cluster)
    with pytest.raises(ValueError, match="would listen beyond loopback, on cable"):
        near.start("KVReceiver", SHAPE, transport="nixl", transport_options={"devices": "cable"})


def other_user(cluster, kind, **config):
    side = cluster.side()
    # That user may be unable to read this Python's files, so all is imported beforehand.
    side.run(lambda host: host.start("KVSender", SHAPE, {"port": 0}, {}) and host.endpoint.close())
    side.run(as_another_user)
    return side.start(kind, SHAPE, **config)


@as_root
def test_another_user_who_knows_the_room_gets_nothing(cluster):
    sender, own = cluster.sender(SHAPE, metrics_port=0), cluster.receiver(SHAPE)
    source, destination = shuffled_pair(1)
    sender.fill(source, 30, 1)
    sender.register("r", 1)
    sender.send("r", source, 30)
    for insecure, text in (False, "it belongs to user 0"), (True, "serves only its own user"):
        stranger = other_user(cluster, "KVReceiver", insecure=insecure)
        stranger.register("r", sender.info(1))
        stranger.receive("r", destination, 30)
        (ending,) = endings("r", stranger)
        assert ending.reason is Reason.BOOTSTRAP_REFUSED and text in ending.detail
        assert "PDFSM_SECRET" in ending.detail and stranger.is_intact()
    port = sender.port
    for method, path in ("GET", "/route"), ("PUT", "/route"), ("PUT", "/unreachable"), ("GET", "/metrics"):
        assert stranger.run(lambda _, m=method, p=path: http_request(port, m, p, b"{}")[0]) == [403]
    for side in sender, own:  # Even if that user knows the control port.
        (address,) = side.run(lambda host: host.endpoint._manager.ctx.info.address)
        assert "hung up" in stranger.run(lambda _, address=address: knock(address))[0] and not knock(address)
        assert await_dropped(side, 1) == {"unauthenticated": 1}
    own.expect(destination, 30, 1)
    own.register("r", sender.info(1))
    own.receive("r", destination, 30)
    succeed("r", sender, own)
    sender.run(break_a_thread)
    (status_port,) = ports(sender)
    until(lambda: "planted" in get(status_port, "/health")[1] and get(port, "/health")[0] == 503)
    for each in port, status_port:
        assert stranger.run(lambda _, each=each: get(each, "/health")) == [(503, "not healthy")]


@as_root
def test_another_user_who_took_the_bootstrap_port_is_not_believed(cluster):
    impostor, receiver = other_user(cluster, "KVSender", insecure=True), cluster.receiver(SHAPE)
    begin(impostor, receiver, "r", 1, *shuffled_pair(1), 30)
    (ending,) = endings("r", receiver)
    assert ending.reason is Reason.BOOTSTRAP_REFUSED and f"user {machines.NOBODY}" in ending.detail


@as_root
@pytest.mark.parametrize("config", [{"secret": SECRET}, {"insecure": True}], ids=["secret", "insecure"])
def test_two_users_are_served_if_they_say_so(cluster, config):
    transfer(cluster.sender(SHAPE, **config), other_user(cluster, "KVReceiver", **config))


@pytest.fixture(params=["sock_diag", "proc"])
def lookup(request):
    unused = "_search_tables" if request.param == "sock_diag" else "_ask_kernel"
    return lambda _: setattr(owners, unused, lambda *_: None)


@as_root
@pytest.mark.parametrize(("bound", "dialled"), [("127.0.0.1",) * 2, ("::1",) * 2, ("::", "127.0.0.1")])
def test_each_end_learns_the_other_s_user(cluster, lookup, bound, dialled):
    def meet(_):
        listener = _ports.listen(bound, 0)
        "".encode("idna")
        os.seteuid(machines.NOBODY)
        client = socket.create_connection((dialled, listener.getsockname()[1]))
        found = [owners.server_user(client)]
        os.seteuid(0)
        accepted = listener.accept()[0]
        found += [owners.server_user(client), owners.client_user(accepted)]
        client.close()  # The kernel then calls it root's.
        return [*found, owners.client_user(accepted)]

    side = cluster.side()
    machines.need_namespaces(side)
    side.run(lookup)
    assert side.run(meet) == [[0, 0, machines.NOBODY, None]]


@as_root
def test_users_that_a_namespace_does_not_map_are_not_taken_for_its_own(cluster):
    def meet(_):
        listener = _ports.listen("127.0.0.1", 0)
        client = socket.create_connection(listener.getsockname())
        if not (child := os.fork()):  # Only a process with one thread can enter one.
            with contextlib.suppress(OSError):
                machines.unshare(machines.USERS)
                os._exit(1 + Access().trusts(listener.accept()[0]))
            os._exit(0)
        with client:
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    (outcome,) = cluster.side().run(meet)
    if not outcome:
        pytest.skip("this process may make no user namespace")
    assert outcome == 1


def test_a_listener_here_does_not_vouch_for_the_same_port_on_another_machine(cluster, lookup):
    near, far = machines.two_machines(cluster)
    for side in near, far:
        side.run(lookup)
    near.run(
        lambda host: setattr(host, "listeners", [_ports.listen("0.0.0.0", each) for each in (2000, 2001)])
    )
    far.run(lambda host: setattr(host, "listener", _ports.listen("0.0.0.0", 2000)))
    far.run(lambda host: setattr(host, "client", socket.create_connection((NEAR, 2000), 30, (FAR, 2001))))
    assert near.run(lambda host: owners.client_user(host.listeners[0].accept()[0])) == [None]
    assert far.run(lambda host: owners.server_user(host.client)) == [None]


@pytest.mark.parametrize("config", TRANSPORTS[:3])
def test_a_name_with_only_an_ipv6_address(cluster, tmp_path, config):
    def name_it(_):  # In that process's own mounts.
        subprocess.run(["mount", "--bind", tmp_path / "hosts", "/etc/hosts"], check=True)

    (tmp_path / "hosts").write_text("fd77::1 prefill\nfd77::2 decode\n")
    sides = machines.two_machines(cluster)
    for number, (side, kind, name) in enumerate(
        zip(sides, ("KVSender", "KVReceiver"), ("prefill", "decode"), strict=True), 1
    ):
        side.run(name_it)
        side.run(lambda _, number=number: machines.ip(f"address add fd77::{number}/64 dev cable nodad"))
        side.start(kind, SHAPE, host="::", advertise_host=name, insecure=True, **config)
    transfer(*sides)


@pytest.mark.mooncake
def test_on_every_address_mooncake_still_takes_an_ipv4_name(cluster):
    sides = machines.two_machines(cluster)
    for side, kind, name in zip(sides, ("KVSender", "KVReceiver"), (NEAR, FAR), strict=True):
        side.start(kind, SHAPE, host="::", advertise_host=name, insecure=True, **MOONCAKE)
    transfer(*sides)
