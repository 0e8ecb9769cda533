"""Starts a process for each rank, carries their notes to the router, and leaves none behind."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pdfsm.demo.errors import BadRequest, StageFailed
from pdfsm.demo.messages import Crashed, Job, Note, Ready, Stage
from pdfsm.demo.pipeline import Pipeline

_EXIT_TIMEOUT_S = 10
_TICK_S = 0.05


@attrs.frozen
class Seat:
    stage: Stage
    rank: int
    ranks: int
    pipeline: Pipeline = attrs.Factory(Pipeline)

    @property
    def place(self) -> int:
        """Among all the ranks of its side."""
        return self.pipeline.stage * self.ranks + self.rank

    def __str__(self) -> str:
        return f"{self.stage}{f' stage {self.pipeline.stage}' * (self.pipeline.stages > 1)} rank {self.rank}"

    def log_in(self, folder: Path) -> Path:
        return folder / f"{self.stage}-{self.place}.log"


@attrs.frozen
class Rank:
    """A rank's view of the demo: its tensor-parallel group, and its line to the router."""

    group: dist.ProcessGroup | None
    _router: Connection
    pipeline: Pipeline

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

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seats: dict[Connection, Seat] = {}
        self._processes: dict[Seat, BaseProcess] = {}

    def launch(self, seat: Seat, work: Work, job: Job) -> None:
        # Forking saves each rank seconds of imports. It is safe because the router has no endpoint and has
        # computed nothing yet. CUDA does not survive it.
        forks = job.options.device == "cpu" and sys.platform == "linux"
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        if not forks:
            multiprocessing.resource_tracker.ensure_running()  # Its start would undo the mask below.
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(seat, work, job, theirs, self._folder), daemon=True)
        # A rank inherits the mask, so Ctrl-C reaches only the router, which ends the ranks in order.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            process.start()
            self._seats[ours], self._processes[seat] = seat, process
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()

    def notes_until_all(
        self, last: type[Note], tick: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Seat, Note]]:
        """Yields the ranks' notes until each has sent one of the type `last`. Calls `tick` often."""
        waiting = set(self._processes)
        while waiting:
            readable = multiprocessing.connection.wait(list(self._seats), _TICK_S)
            for line in [line for line in self._seats if line in readable]:
                note = self._read(line)
                if isinstance(note, last):
                    waiting.discard(self._seats[line])
                yield self._seats[line], note
            tick()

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
            # A rank whose neighbour was killed may complain first. Name the one that was killed.
            time.sleep(4 * _TICK_S)
            for seat, process in self._processes.items():
                if (process.exitcode or 0) < 0:
                    raise self._died(seat)
            raise self._failure(self._seats[line], f"failed: {note.cause}")
        return note

    def _died(self, seat: Seat) -> StageFailed:
        self._processes[seat].join(_EXIT_TIMEOUT_S)
        return self._failure(seat, f"died with exit status {self._processes[seat].exitcode}")

    def _failure(self, seat: Seat, what: str) -> StageFailed:
        log = seat.log_in(self._folder)
        printed = log.read_text(errors="replace").strip() if log.exists() else ""
        return StageFailed(f"{seat} {what}" + (f"\nIt had printed:\n{printed}" if printed else ""))


@contextlib.contextmanager
def running(ranks: Mapping[Seat, tuple[Work, Job]]) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="pdfsm-demo-") as folder:
        cluster = Cluster(Path(folder))
        try:
            for seat, (work, job) in ranks.items():
                cluster.launch(seat, work, job)
            yield cluster
            cluster.broadcast(None)
            cluster.join()
        finally:
            cluster.stop()


def _serve(seat: Seat, work: Work, job: Job, router: Connection, folder: Path) -> None:
    gc.freeze()  # Or a forked rank's first collection copies every page that the imports filled.
    signal.signal(signal.SIGTERM, _unwind)
    threading.Thread(target=_end_with_the_router, daemon=True).start()
    # The terminal is the router's alone. It shows what a rank's libraries printed if that rank fails.
    with seat.log_in(folder).open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    all_ranks = (
        job.options.prefill_tp * job.options.prefill_pp + job.options.decode_tp * job.options.decode_pp
    )
    torch.set_num_threads(max(1, min(8, (os.cpu_count() or 1) // all_ranks)))
    torch.set_grad_enabled(False)
    try:
        work(job, Rank(_join_group(seat, folder), router, seat.pipeline))
    except Exception as error:
        if not isinstance(error, BadRequest | StageFailed | ImportError):
            traceback.print_exc()
        with contextlib.suppress(OSError):
            router.send(Crashed(str(error) or type(error).__name__))


def _join_group(seat: Seat, folder: Path) -> dist.ProcessGroup | None:
    stages = seat.pipeline.stages
    if seat.ranks * stages == 1:
        return None
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    meeting = f"file://{folder / seat.stage}"
    dist.init_process_group("gloo", init_method=meeting, rank=seat.place, world_size=seat.ranks * stages)
    if stages == 1:
        return dist.group.WORLD
    if seat.ranks == 1:
        return None
    members = [list(range(first, first + seat.ranks)) for first in range(0, seat.ranks * stages, seat.ranks)]
    groups: list[Any] = [dist.new_group(each) for each in members]
    return groups[seat.pipeline.stage]  # type: ignore[no-any-return]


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
