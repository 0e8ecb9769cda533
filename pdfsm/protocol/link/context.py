"""What a record knows of its rank: the time, the settings, and how to signal and command."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from pdfsm._config import Config
from pdfsm._events import FailureReason
from pdfsm.fsm.driver import Driver
from pdfsm.protocol.link import handshake
from pdfsm.protocol.link.commands import Command
from pdfsm.wire.messages import MAX_NUMBER, Address, Failure, PeerInfo, printable


def _ignore(_name: str, _error: BaseException) -> None:
    pass


class Context:
    def __init__(self, info: PeerInfo, config: Config, is_sender: bool, driver: Driver, seed: int) -> None:
        self.info, self.config, self.is_sender, self.driver = info, config, is_sender, driver
        self.start, self.signal = driver.start, driver.signal
        self.model_id = config.model_id
        """For the requests that are registered from now on."""
        self.commands: list[Command] = []
        self.closed = False
        self.moved_bytes = 0
        self.dropped: Counter[str] = Counter()
        self.unreachable: dict[Address, str] = {}
        """What the network was found to block, for the text of a timeout. Other threads fill it."""
        self.shared: dict[str, Any] = {}
        """For the Python in users' specs. `on_user_error` hears what that raises."""
        self.on_user_error: Callable[[str, BaseException], None] = _ignore
        self._seed = seed

    @property
    def now(self) -> float:
        return self.driver.now

    def command(self, command: Command) -> None:
        self.commands.append(command)

    def failure(self, reason: FailureReason, problem: str) -> Failure:
        detail = printable(f"{handshake.name(self.info, self.is_sender)}: {problem}")
        return Failure(reason.value, detail, self.is_sender)

    def draw(self) -> int:
        """A number that this rank has not used before."""
        self._seed = self._seed % MAX_NUMBER + 1
        return self._seed
