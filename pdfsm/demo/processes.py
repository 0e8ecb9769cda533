"""Starts a process for each rank, carries their notes to the router, and leaves none behind."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pdfsm.demo.errors import BadRequest, StageFailed
from pdfsm.demo.messages import Crashed, Job, Note, Ready, Stage

_EXIT_TIMEOUT_S = 10


@attrs.frozen
class Seat:
    stage: Stage
    rank: int
    ranks: int

    def __str__(self) -> str:
        return f"{self.stage} rank {self.rank}"


@attrs.frozen
class Rank:
    """A rank's view of the demo: its tensor-parallel group, and its line to the router."""

    group: dist.ProcessGroup | None
    _router: Connection

    def tell(self, note: Note) -> None:
        self._router.send(note)

    def start(self, ready: Ready) -> dict[Stage, int]:
        """Waits until every rank is ready, and returns each sending stage's bootstrap port."""
        self.tell(ready)
        ports: dict[Stage, int] = self._router.recv()
        return ports

    def wait_for_the_others(self) -> None:
        self._router.recv()


Work = Callable[[Job, Rank], None]


class Cluster:
    """The router's view of the ranks."""

    def __init__(self) -> None:
        self._seats: dict[Connection, Seat] = {}
        self._processes: dict[Seat, BaseProcess] = {}

    def launch(self, seat: Seat, work: Work, job: Job, folder: str) -> None:
        # Forking saves each rank seconds of imports. It is safe because the router has no endpoint and has
        # computed nothing yet. CUDA does not survive it.
        forks = job.options.device == "cpu" and sys.platform == "linux"
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        if not forks:
            multiprocessing.resource_tracker.ensure_running()  # Its start would undo the mask below.
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(seat, work, job, theirs, folder), daemon=True)
        # A rank inherits the mask, so Ctrl-C reaches only the router, which ends the ranks in order.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            process.start()
            self._seats[ours], self._processes[seat] = seat, process
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()

    def notes_until_all(self, last: type[Note]) -> Iterator[tuple[Seat, Note]]:
        """Yields the ranks' notes until each has sent one of the type `last`."""
        waiting = set(self._processes)
        while waiting:
            readable = multiprocessing.connection.wait(list(self._seats))
            for line in [line for line in self._seats if line in readable]:
                note = self._read(line)
                if isinstance(note, last):
                    waiting.discard(self._seats[line])
                yield self._seats[line], note

    def broadcast(self, message: object) -> None:
        for line, seat in self._seats.items():
            try:
                line.send(message)
            except OSError:
                raise self._died(seat) from None

    def join(self) -> None:
        deadline_s = time.monotonic() + _EXIT_TIMEOUT_S
        for process in self._processes.values():
            process.join(max(0, deadline_s - time.monotonic()))

    def stop(self) -> None:
        for process in self._processes.values():
            process.terminate()
        try:
            self.join()
        finally:
            for process in self._processes.values():
                process.kill()
                process.join()

    def _read(self, line: Connection) -> Note:
        try:
            note: Note = line.recv()
        except (EOFError, OSError):
            raise self._died(self._seats[line]) from None
        if isinstance(note, Crashed):
            raise StageFailed(f"{self._seats[line]}: {note.cause}")
        return note

    def _died(self, seat: Seat) -> StageFailed:
        self._processes[seat].join(_EXIT_TIMEOUT_S)
        return StageFailed(f"{seat} died with exit status {self._processes[seat].exitcode}")


@contextlib.contextmanager
def running(ranks: Mapping[Seat, tuple[Work, Job]]) -> Iterator[Cluster]:
    cluster = Cluster()
    with tempfile.TemporaryDirectory(prefix="pdfsm-demo-") as folder:
        try:
            for seat, (work, job) in ranks.items():
                cluster.launch(seat, work, job, folder)
            yield cluster
            cluster.broadcast(None)
            cluster.join()
        finally:
            cluster.stop()


def _serve(seat: Seat, work: Work, job: Job, router: Connection, folder: str) -> None:
    signal.signal(signal.SIGTERM, _unwind)
    threading.Thread(target=_end_with_the_router, daemon=True).start()
    os.dup2(2, 1)  # Standard output is the router's alone, whatever native libraries print.
    all_ranks = job.options.prefill_tp + job.options.decode_tp
    torch.set_num_threads(max(1, min(8, (os.cpu_count() or 1) // all_ranks)))
    torch.set_grad_enabled(False)
    try:
        work(job, Rank(_join_group(seat, folder), router))
    except Exception as error:
        expected = isinstance(error, BadRequest | StageFailed)
        with contextlib.suppress(OSError):
            router.send(Crashed(str(error) if expected else f"{type(error).__name__}: {error}"))


def _join_group(seat: Seat, folder: str) -> dist.ProcessGroup | None:
    if seat.ranks == 1:
        return None
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    store = dist.FileStore(os.path.join(folder, seat.stage), seat.ranks)
    dist.init_process_group("gloo", store=store, rank=seat.rank, world_size=seat.ranks)
    return dist.group.WORLD


def _unwind(number: int, frame: object) -> None:
    """Leaves through the `with` blocks, which close the endpoints."""
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _end_with_the_router() -> None:
    router = multiprocessing.parent_process()
    assert router is not None
    router.join()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_EXIT_TIMEOUT_S)
    os._exit(1)
