"""Other machines and other users, made of namespaces and user ids. No packet leaves them."""

import codecs
import ctypes
import ipaddress
import os
import secrets
import shutil
import signal
import socket
import subprocess

import pytest

from pdfsm.transports import shm
from pdfsm.transports.mooncake import handshake as mooncake_handshake
from pdfsm.transports.mooncake import ports as mooncake_ports
from tests.cluster import PATIENCE_S

NEAR, NEAR_TOO, FAR = "10.77.0.1", "10.77.0.3", "10.77.0.2"
_PR_SET_PDEATHSIG = 1
NOBODY = 65534
MOUNTS, IPC, USERS, PID, NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def unshare(kind):
    if ctypes.CDLL(None, use_errno=True).unshare(kind):
        raise OSError(ctypes.get_errno(), "this process may make no namespace")


def need_namespaces(side):
    try:
        side.run(lambda _: unshare(NETWORK))
    except OSError as error:
        pytest.skip(str(error))
    if _IP is None:
        pytest.skip("the program ip is missing")
    side.run(lambda _: ip("link set lo up"))
    side.run(_see_own_interfaces)


def _see_own_interfaces(_host):
    """UCX looks for them in sysfs. This process's mounts are its own from now on."""
    unshare(MOUNTS)
    for arguments in "--make-rprivate /", "-t sysfs none /sys":
        subprocess.run(["mount", *arguments.split()], check=True)


def ip(command):
    subprocess.run([_IP, *command.split()], check=True)


def join(side, other):
    """Moves `side` into the network of `other`."""
    path = f"/proc/{other.ranks[0].process.pid}/ns/net"

    def enter(_):
        with open(path) as namespace:
            assert not ctypes.CDLL(None).setns(namespace.fileno(), NETWORK)

    side.run(enter)
    side.run(_see_own_interfaces)
    return side


def in_a_container(side, kind=PID):
    """With processes of its own, as in a pod."""

    def move(_):
        unshare(kind)
        if kind == PID:  # Only a child enters it. It takes this process's place, and dies with it.
            if child := os.fork():
                os._exit(os.waitpid(child, 0)[1])
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            unshare(MOUNTS)  # CUDA finds its own threads in /proc.
            for arguments in "--make-rprivate /", "-t proc proc /proc":
                subprocess.run(["mount", *arguments.split()], check=False)

    try:
        side.run(move)
    except OSError as error:
        pytest.skip(str(error))
    return side


def two_machines(cluster):
    """A process on each, with a cable between them. The near one has two addresses."""
    near, far = cluster.side(), cluster.side()
    for side in near, far:
        need_namespaces(side)
        side.run(as_another_machine)
    process = far.ranks[0].process.pid
    near.run(lambda _: ip(f"link add cable type veth peer name cable netns {process}"))
    for side, addresses in (near, (NEAR, NEAR_TOO)), (far, (FAR,)):
        side.run(lambda _, own=addresses: [ip(f"address add {each}/24 dev cable") for each in own])
        side.run(lambda _: ip("link set cable up"))
    return near, far


def as_another_machine(_host):
    """So that no local path is taken."""
    name = secrets.token_hex(8)
    shm.reach = lambda: name


def as_another_user(_host):
    codecs.lookup("idna")  # Sockets load it late, and that user may be unable to read this Python's files.
    os.setuid(NOBODY)


def listening(_host=None):
    """The addresses at which this process listens."""
    found = set()
    for descriptor, port in mooncake_ports.descriptors().items():
        if mooncake_ports.listeners({descriptor: port}):
            with mooncake_ports.borrowed(descriptor) as listener:
                found.add((str(ipaddress.ip_address(listener.getsockname()[0])), port))
    return found


def connects(address, timeout_s=PATIENCE_S, source=None):
    try:
        socket.create_connection(address, timeout_s, source).close()
    except OSError:
        return False
    return True


def handshake_answers(addresses):
    """What each gives for Mooncake's plain request for its keys."""
    answers = []
    for address in addresses:
        try:
            with socket.create_connection(address, 0.5, (_source(address), 0)) as connection:
                connection.settimeout(PATIENCE_S)
                mooncake_handshake.send(connection, mooncake_handshake.METADATA, b"{}")
                connection.shutdown(socket.SHUT_WR)
                answers.append(connection.makefile("rb").read())
        except OSError:
            answers.append(b"")
    return answers


def _source(address):
    """Not the one that the process itself would use."""
    return "127.0.0.2" if address[0].startswith("127.") else ""
