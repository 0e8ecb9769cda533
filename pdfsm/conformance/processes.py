"""Forked processes that each hold one object, and that a check calls, freezes and kills."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from pdfsm.conformance.subject import Subject

_PR_SET_PDEATHSIG = 1
_SHOWN_OUTPUT_BYTES = 1500


class Violation(Exception):
    """The transport did what it must not, or did not do what it must."""


def require(holds: object, problem: str) -> None:
    if not holds:
        raise Violation(problem)


class Actor(Protocol):
    def tick(self) -> None:
        """Runs between calls."""


class Process:
    def __init__(self, name: str, subject: Subject, kind: Callable[..., Actor], *arguments: object) -> None:
        """It builds `kind(subject, *arguments)`. Nothing waits for that before the first call."""
        self.name, self._subject, self._awaited = name, subject, ["starting"]
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, self._output.fileno(), subject, kind, arguments)
        )
        self._process.start()
        theirs.close()
        assert self._process.pid is not None
        self.pid, self.killed = self._process.pid, False

    def __call__(self, method: str, *arguments: object, doing: str = "") -> Any:
        self.begin(method, *arguments, doing=doing)
        return self.result()

    def begin(self, method: str, *arguments: object, doing: str = "") -> None:
        self._awaited.append(doing or f"in {method}")
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send((method, arguments))

    def result(self) -> Any:
        """Waits for all calls, and returns what the last gave."""
        value = None
        while self._awaited:
            doing = self._awaited.pop(0)
            # A call may itself wait for the patience, and then knows better what went wrong.
            limit_s = 1.5 * self._subject.patience_s
            require(self._pipe.poll(limit_s), f"the {self.name} was stuck for {limit_s:g} s {doing}")
            try:
                problem, value = self._pipe.recv()
            except (EOFError, ConnectionError):
                raise Violation(f"the {self.name} {self._ending()} {doing}") from None
            require(not problem, f"the {self.name}, {doing}: {problem}")
        return value

    def freeze(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)
        self.await_frozen()

    def await_frozen(self) -> None:
        def is_frozen() -> bool:
            self.require_alive()
            states = []
            for thread in Path(f"/proc/{self.pid}/task").iterdir():
                with contextlib.suppress(OSError):
                    states.append((thread / "stat").read_text().rpartition(")")[2].split()[0])
            return set(states) <= set("TtZX")

        if not eventually(self._subject, is_frozen):
            self.result()
            raise Violation(f"the {self.name} never got to the middle of a transfer")

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        self.killed = True
        self._process.kill()
        self._process.join()

    def require_alive(self) -> None:
        if not self.killed and not self._process.is_alive():
            raise Violation(f"the {self.name} {self._ending()}")

    def close(self) -> str:
        """Returns the end of what it has printed."""
        self.kill()
        self._process.close()
        self._pipe.close()
        with self._output as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _SHOWN_OUTPUT_BYTES))
            return output.read().decode(errors="replace").strip()

    def _ending(self) -> str:
        self._process.join(self._subject.patience_s)
        code = self._process.exitcode or 0
        return f"crashed with {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


class Processes:
    """Those of one check."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.started: list[Process] = []

    def start(self, name: str, kind: Callable[..., Actor], *arguments: object) -> Process:
        self.started.append(Process(name, self.subject, kind, *arguments))
        return self.started[-1]


def eventually(subject: Subject, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
    deadline = time.monotonic() + (subject.patience_s if timeout_s is None else timeout_s)
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(subject.tick_s)
    return True


def _serve(
    pipe: Connection, output: int, subject: Subject, kind: Callable[..., Actor], arguments: tuple[object, ...]
) -> None:
    # A frozen process would outlive a suite that is killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(2, all_threads=False)
    try:
        actor = kind(subject, *arguments)
        pipe.send(("", None))
        while True:
            while not pipe.poll(subject.tick_s):
                actor.tick()
            method, arguments = pipe.recv()
            pipe.send(("", getattr(actor, method)(*arguments)))
            actor.tick()
    except Exception as error:
        if not isinstance(error, Violation):
            os.write(2, traceback.format_exc().encode())
        pipe.send((str(error) if isinstance(error, Violation) else f"{type(error).__name__}: {error}", None))
        while True:
            signal.pause()
