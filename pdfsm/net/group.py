"""The collectives of a tensor-parallel group, over TCP connections of our own.

The host's group carries one all-gather, of addresses, in the constructor. Anything later on that group
could pair up with a collective of the host's.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import queue
import secrets
import select
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from pdfsm._ports import PortRange, listen_within
from pdfsm.access.door import Dialogue, Door, read_exactly
from pdfsm.net.channel import own_address, resolve
from pdfsm.wire.messages import format_addr

WAIT_SLICE_MS = 50
_CONTACT_BYTES = 2048
_LENGTH_BYTES = 8


class GroupError(RuntimeError):
    pass


class WaitClock:
    """Counts time spent waiting in short slices. A long slice was a pause of this rank, and counts little."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._last, self.waited_s = timeout_s, time.monotonic(), 0.0

    def check(self, rank: int, verb: str = "poll") -> None:
        now = time.monotonic()
        self.waited_s += min(now - self._last, 2e-3 * WAIT_SLICE_MS)
        self._last = now
        if self.waited_s > self._timeout_s:
            raise GroupError(f"rank {rank} did not {verb} within group_timeout_s={self._timeout_s:g}")


class _Contact(msgspec.Struct, frozen=True):
    error: str = ""
    network: str = ""
    ip: str = ""
    advertised: str = ""
    port: int = 0
    token: bytes = b""


class Group:
    def __init__(
        self,
        group: Any,
        timeout_s: float,
        host: str = "127.0.0.1",
        advertise_host: str | None = None,
        port_range: PortRange | None = None,
    ) -> None:
        """Every rank of `group` must call it. It listens on `host` until all are connected."""
        self.rank, self.size, self.timeout_s, self._process = 0, 1, timeout_s, os.getpid()
        self._links: dict[int, socket.socket] = {}
        self.doorbell_links: dict[int, socket.socket] = {}
        self.hosts: dict[int, str] = {}
        """Where this rank reaches each of the others."""
        if group is None:
            return
        if not all(hasattr(group, name) for name in ("rank", "size", "allgather")):
            raise ValueError(
                f"group must be a torch.distributed group that this rank is in, or None, not {group!r}"
            )
        if isinstance(group, dist.ProcessGroup) and torch.device("cpu") not in group._device_types:
            raise ValueError(
                f"group must use gloo, not {group.name()}: make one with new_group(backend='gloo')"
            )
        self.rank, self.size = group.rank(), group.size()
        if self.size > 1:
            try:
                self._connect(group, host, advertise_host, port_range)
            except BaseException:
                self.close()
                raise

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's bytes."""
        rows = [bytearray(data if rank == self.rank else 0) for rank in range(self.size)]

        def buffers(rank: int) -> Iterator[bytearray]:
            yield (length := bytearray(_LENGTH_BYTES))
            rows[rank] = bytearray(int.from_bytes(length))
            yield rows[rank]

        self._exchange([len(data).to_bytes(_LENGTH_BYTES) + data], [*map(buffers, range(self.size))])
        return [bytes(row) for row in rows]

    @torch.inference_mode()
    def broadcast(self, tensors: Sequence[tuple[torch.Tensor, int]]) -> None:
        """Fills each tensor from the rank beside it."""
        buffers: list[list[Any]] = [[] for _ in range(self.size)]
        staged = []
        for tensor, rank in tensors if self.size > 1 else ():
            on_host = raw = tensor.view(torch.uint8)
            if not (raw.is_cpu and raw.is_contiguous()):
                on_host = torch.empty(raw.shape, dtype=torch.uint8, device="cpu", pin_memory=raw.is_cuda)
                if rank == self.rank:
                    on_host.copy_(raw)
                else:
                    staged.append((raw, on_host))
            buffers[rank].append(on_host.view(-1).numpy())
        self._exchange(buffers[self.rank], buffers)
        for raw, on_host in staged:
            raw.copy_(on_host)

    def close(self) -> None:
        """The other ranks notice at their next wait. In a forked child it only closes the child's copies."""
        for link in (*self._links.values(), *self.doorbell_links.values()):
            if os.getpid() == self._process:
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)
            link.close()

    def _exchange(self, outgoing: Sequence[Any], incoming: Sequence[Iterable[Any]]) -> None:
        """Sends `outgoing` to every other rank, while it fills `incoming[rank]` from each."""
        streams = {
            (rank, event): _stream(move, buffers)
            for rank, link in self._links.items()
            for event, move, buffers in (
                (select.POLLOUT, link.send, outgoing),
                (select.POLLIN, link.recv_into, incoming[rank]),
            )
        }
        clock = WaitClock(self.timeout_s)
        while True:
            waits: dict[int, int] = {}
            for (rank, event), stream in list(streams.items()):
                try:
                    next(stream)
                    waits[rank] = waits.get(rank, 0) | event
                except StopIteration:
                    del streams[rank, event]
                except OSError:
                    raise GroupError(f"rank {rank} has closed or died") from None
            if not waits:
                return
            clock.check(min(waits))
            wait_for((self._links[rank], events) for rank, events in waits.items())

    def _connect(
        self, group: Any, host: str, advertise_host: str | None, port_range: PortRange | None
    ) -> None:
        try:
            ip = resolve(host)
            listener = listen_within(ip, port_range)
        except (OSError, ValueError) as error:
            with contextlib.suppress(GroupError):  # The other ranks fail at once, and learn why.
                self._gather_contacts(group, _Contact(ascii(error)[:1024]))
            raise
        with listener:
            port, token = listener.getsockname()[1], secrets.token_bytes(16)
            ours = _Contact("", _network(), ip, advertise_host or ip, port, token)
            contacts = self._gather_contacts(group, ours)
            for rank, contact in enumerate(contacts):
                if contact.error:
                    raise RuntimeError(f"rank {rank} of the group could not start: {contact.error}")
                is_local = contact.network == ours.network
                self.hosts[rank] = own_address(contact.ip) if is_local else contact.advertised
            for rank, contact in enumerate(contacts[: self.rank]):
                self._dial(rank, contact)
            self._accept(listener, token)
        for link in (*self._links.values(), *self.doorbell_links.values()):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(False)

    def _gather_contacts(self, group: Any, ours: _Contact) -> list[_Contact]:
        data = list(msgspec.json.encode(ours).ljust(_CONTACT_BYTES))
        row = torch.tensor(data, dtype=torch.uint8, device="cpu")
        rows = [torch.empty_like(row) for _ in range(self.size)]
        # Whoever drops these last needs the GIL. If that were gloo's thread, it would abort an exit.
        self._gloo_tensors = row, rows
        options: Any = torch._C._distributed_c10d.AllgatherOptions()
        options.timeout = datetime.timedelta(seconds=self.timeout_s)
        try:
            group.allgather([rows], [row], options).wait(options.timeout)
        except RuntimeError as error:
            cause = f"not every rank made this endpoint within group_timeout_s={self.timeout_s:g}"
            raise GroupError(f"{cause}: {error}".partition("\n")[0]) from None
        return [msgspec.json.decode(each.numpy().tobytes(), type=_Contact) for each in rows]

    def _dial(self, rank: int, contact: _Contact) -> None:
        address = self.hosts[rank], contact.port
        try:
            for lane, links in enumerate((self._links, self.doorbell_links)):
                links[rank] = socket.create_connection(address, self.timeout_s)
                links[rank].sendall(_greeting(contact.token, self.rank, lane))
        except OSError as error:
            cure = "Give every rank a Config.host that the other ranks reach"
            raise GroupError(f"cannot reach rank {rank} at {format_addr(address)}: {error}. {cure}") from None

    def _accept(self, listener: socket.socket, token: bytes) -> None:
        """Takes two connections from each higher rank. Without the token, a stranger gets none."""
        expected = {
            _greeting(token, rank, lane): (links, rank)
            for rank in range(self.rank + 1, self.size)
            for lane, links in enumerate((self._links, self.doorbell_links))
        }
        arrivals: queue.Queue[tuple[socket.socket, bytes]] = queue.Queue()
        size_bytes, unseen = len(_greeting(token, 0, 0)), {each: each for each in expected}

        def meet(_link: socket.socket) -> Dialogue[bytes]:
            greeting = yield from read_exactly(size_bytes)
            return unseen.pop(greeting, None)

        door = Door("group", listener, meet, lambda *arrival: arrivals.put(arrival))
        clock = WaitClock(self.timeout_s)
        with contextlib.closing(door):
            while expected:
                clock.check(min(rank for _, rank in expected.values()), "connect")
                with contextlib.suppress(queue.Empty):
                    link, greeting = arrivals.get(timeout=WAIT_SLICE_MS / 1000)
                    links, rank = expected.pop(greeting)
                    links[rank] = link


def wait_for(events: Iterable[tuple[socket.socket, int]]) -> None:
    """For one slice at most."""
    poller = select.poll()
    for link, mask in events:
        poller.register(link, mask)
    poller.poll(WAIT_SLICE_MS)


def _stream(move: Any, buffers: Iterable[Any]) -> Iterator[None]:
    """Sends or fills the buffers, and yields whenever the socket would block."""
    for buffer in buffers:
        rest = memoryview(buffer)
        while rest:
            try:
                moved = move(rest)
            except BlockingIOError:
                yield
                continue
            if not moved:
                raise ConnectionResetError
            rest = rest[moved:]


def _greeting(token: bytes, rank: int, lane: int) -> bytes:
    return token + (2 * rank + lane).to_bytes(4)


def _network() -> str:
    """Equal for two processes that share their network interfaces."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    except OSError:
        return secrets.token_hex(16)
