"""Starts worker processes, here or on another host, and calls the actors in them."""

from __future__ import annotations

import contextlib
import inspect
import multiprocessing
import os
import pkgutil
import select
import signal
import threading
import time
import typing
from collections.abc import Callable, Sequence
from multiprocessing import connection
from typing import Any

import msgspec

from pdfsm._ports import bind_within
from pdfsm.bench.work import Address, BenchError, Place

# A message names one of these and a public method, so it carries data and never code.
_ACTORS = {
    "nixl": "nixl:NixlHost",
    "host": "host:Host",
    "replay": "replay:Replay",
    **{name.lower(): f"alone:{name}" for name in ("Copying", "Kernels", "Planning", "Polling", "Triggers")},
}
_PRELOADED = ["pdfsm.bench.actors.replay", "pdfsm.bench.actors.alone"]
_CLOCK_PROBES = 20


class Worker:
    def __init__(self, link: Any, stop: Callable[[], None] = lambda: None) -> None:
        self.link, self._stop = link, stop
        self.ahead_s = 0.0
        """How far the worker's clock is ahead of ours."""

    def submit(self, method: str, **arguments: object) -> Worker:
        with contextlib.suppress(OSError):  # `result` reports the death.
            self.link.send_bytes(msgspec.msgpack.encode((method, arguments)))
        return self

    def result(self) -> Any:
        try:
            value, error = msgspec.msgpack.decode(self.link.recv_bytes())
        except (EOFError, OSError):
            raise BenchError(
                "a worker process ended, perhaps out of memory: --verbose shows its log"
            ) from None
        if error is not None:
            raise BenchError(error)
        return value

    def call(self, method: str, **arguments: object) -> Any:
        return self.submit(method, **arguments).result()

    def compare_clocks(self) -> None:
        """The quickest round trip bounds the error to half of its length."""
        probes = [(time.monotonic(), self.call("clock"), time.monotonic()) for _ in range(_CLOCK_PROBES)]
        sent_s, theirs_s, back_s = min(probes, key=lambda probe: probe[2] - probe[0])
        self.ahead_s = theirs_s - (sent_s + back_s) / 2

    def close(self) -> None:
        self.link.close()
        self._stop()


def gather(workers: Sequence[Worker]) -> list[Any]:
    """Raises the first error to come, since the others may wait for that worker for ever."""
    waiting, results = {worker.link: worker for worker in workers}, {}
    while waiting:
        for link in connection.wait(list(waiting)):
            results[link] = waiting.pop(link).result()
    return [results[worker.link] for worker in workers]


def start_here(place: Place) -> Worker:
    ours, theirs = multiprocessing.Pipe()
    process = _fork(theirs, place)

    def stop() -> None:
        process.kill()
        process.join()

    return Worker(ours, stop)


def start_there(server: Address, secret: str) -> Worker:
    try:
        worker = Worker(connection.Client((server.host, server.port), authkey=secret.encode()))
    except (OSError, EOFError, multiprocessing.AuthenticationError) as error:
        raise BenchError(
            f"{server.host}:{server.port} did not let us in ({error}): "
            "run `pdfsm bench --serve` there, with the same secret"
        ) from None
    worker.compare_clocks()
    return worker


def serve(place: Place, port: int, announce: Callable[[int], None]) -> None:
    """The decode half: a worker for every caller that knows the secret, until interrupted."""
    assert place.secret is not None
    key = place.secret.encode()

    def listen(free: int) -> connection.Listener:
        return connection.Listener((place.host, port or free), backlog=16, authkey=key)

    with bind_within(None if port else place.port_range, listen) as listener:
        announce(int(listener.address[1]))
        while True:
            with contextlib.suppress(ConnectionError, EOFError, multiprocessing.AuthenticationError):
                _fork(listener.accept(), place)


def _fork(link: Any, place: Place) -> multiprocessing.process.BaseProcess:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)  # So torch is imported once, and a worker starts at once.
    process = context.Process(target=_work, args=(link, place), daemon=True)
    with link:
        process.start()
    return process


def _work(link: Any, place: Place) -> None:
    import torch

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not place.verbose:  # Every Mooncake engine logs a harmless error as it starts.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.dup2(2, 1)  # Peers print, and stdout belongs to the report.
    threading.Thread(target=_exit_on_hang_up, args=(link,), daemon=True).start()
    actor = None
    with contextlib.suppress(EOFError, OSError):
        while True:
            method, arguments = msgspec.msgpack.decode(link.recv_bytes())
            value, error = None, None
            try:
                if method == "clock":
                    value = time.monotonic()
                elif method in _ACTORS:
                    kind = pkgutil.resolve_name(f"pdfsm.bench.actors.{_ACTORS[method]}")
                    actor = kind(place, **_typed(kind.__init__, arguments))
                else:
                    function = getattr(actor, method.lstrip("_"))
                    value = function(**_typed(function, arguments))
            except Exception as caught:  # Whatever it is, the coordinator shows it as the row's failure.
                error = str(caught) if isinstance(caught, BenchError) else _with_origin(caught)
            link.send_bytes(msgspec.msgpack.encode((value, error)))
    os._exit(0)


def _typed(function: Callable[..., object], arguments: dict[str, object]) -> dict[str, Any]:
    hints = typing.get_type_hints(function)
    return {name: msgspec.convert(value, hints[name]) for name, value in arguments.items()}


def _with_origin(error: Exception) -> str:
    frame = inspect.trace(0)[-1]
    return f"{type(error).__name__}: {error} ({os.path.basename(frame.filename)}, line {frame.lineno})"


def _exit_on_hang_up(link: Any) -> None:
    watch = select.poll()
    watch.register(link.fileno(), select.POLLRDHUP)
    watch.poll()
    os._exit(0)
