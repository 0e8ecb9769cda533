"""The driver's observer on a running endpoint. It feeds the journal, the counts, the trace and the log."""

from __future__ import annotations

import contextlib
import logging
import urllib.parse
from collections.abc import Callable

import msgspec
from prometheus_client import CollectorRegistry

from pdfsm._config import Config
from pdfsm._events import FailureReason
from pdfsm.access.policy import Access
from pdfsm.fsm.driver import Observer
from pdfsm.fsm.record import Record
from pdfsm.net.http_server import Request as HttpRequest
from pdfsm.net.status_server import StatusServer
from pdfsm.observe import metrics
from pdfsm.observe.counts import Counts
from pdfsm.observe.escaping import escaped
from pdfsm.observe.journal import Account, Journal
from pdfsm.observe.listing import MAX_LISTED, ListedRequest, Listing
from pdfsm.observe.story import Story
from pdfsm.observe.stragglers import Stragglers
from pdfsm.observe.tracing import Tracer
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.manager import Manager
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.recv_buffer import RecvBuffer
from pdfsm.protocol.receive.session import RecvSession
from pdfsm.protocol.send.session import SendSession

_log = logging.getLogger("pdfsm")
_REMEMBERED_CAUSES = 1024


class Monitor(Observer):
    """Built before the ranks meet, so that a port or a folder that is not to be had fails them all."""

    def __init__(self, config: Config, ip: str, spec: str, rank: int, ranks: int) -> None:
        self.journal, self._counts = Journal(), Counts()
        self._spec, self._config = spec, config
        self.listing_problem: Callable[[], str] = lambda: ""
        """Why receivers cannot find this sender rank."""
        self._logged: dict[str, None] = {}
        self._source: metrics.Source | None = None
        self._tracer: Tracer | None = None
        self._server: StatusServer | None = None
        with contextlib.ExitStack() as self._resources:
            if config.metrics_port is not None:
                group = config.dp_rank * config.pp_size + config.pp_rank
                port = config.metrics_port and config.metrics_port + group * ranks + rank
                pages = {"/metrics": lambda _: self.scrape(), "/health": self._health}
                self._server = StatusServer(ip, port, Access.of(config), pages, {"/requests": self._requests})
                self._resources.callback(self._server.close)
            if config.trace_dir is not None:
                self._tracer = Tracer(config.trace_dir, spec, config.dp_rank, rank, config.trace_max_bytes)
                self._resources.callback(self._tracer.close)
            self._resources = self._resources.pop_all()

    @property
    def metrics_port(self) -> int | None:
        return None if self._server is None else self._server.port

    def watch(
        self,
        manager: Manager[Peer],
        lock: contextlib.AbstractContextManager[object],
        catch_up: Callable[[], None],
        error: Callable[[], str],
        spec_digest: str,
    ) -> None:
        """`catch_up` is called under `lock`, and takes in the host's calls and the time."""
        self._catch_up, self.stragglers = catch_up, Stragglers(self.journal, lock, manager.ctx.info.rank)
        self._lock = lock
        manager.ctx.on_user_error = _log_user_error
        trace = None if self._tracer is None else self._tracer.file
        self._source = metrics.Source(
            self._spec,
            manager,
            lock,
            lambda: error() or self.listing_problem(),
            self._counts,
            self.journal,
            trace,
        )
        if self._tracer is not None:
            specs = {name: machine.spec for name, machine in manager.driver.machines.items()}
            self._tracer.begin(manager.ctx.info, specs, spec_digest)

    def log_model_id(self, ctx: Context) -> None:
        level = logging.DEBUG if ctx.info.rank else logging.INFO
        _log.log(level, "the %s endpoint has the model id %r", self._spec, ctx.model_id)

    def register_metrics(self, registry: CollectorRegistry | None, name: str | None) -> None:
        if self._source is None:
            raise ValueError("metrics cannot be registered: the endpoint is closed")
        self._resources.callback(metrics.register(self._source, registry, name))

    def story(self, request_id: str) -> Story | None:
        with self._lock:
            self._catch_up()
            return self.journal.story(request_id)

    def stories(self, containing: str = "", limit: int | None = None) -> list[Story]:
        """The lock is taken for each, so that no poll waits for all."""
        with self._lock:
            self._catch_up()
            kinds = self.journal.ids()
        ids = (each for kind in kinds for each in [each for each in kind if containing in each][:limit])
        return [story for story in map(self.story, ids) if story is not None]

    def scrape(self) -> tuple[int, bytes]:
        source = self._source
        return (503, b"not running") if source is None else (200, metrics.exposition(source))

    def close(self) -> None:
        self._source = None
        self._resources.close()

    def started(self, record: Record, now: float) -> None:
        self._counts.started[record.SPEC] += 1
        self.journal.started(record, now)
        if self._tracer is not None:
            self._tracer.started(record, now)

    def fired(self, record: Record, signal: str, source: str, now: float) -> None:
        accounts, state = self.journal.accounts, record.state
        if (account := accounts.get(record)) is not None:
            account.note((signal, source, state, False), now)
            (self.journal.note_moving if source == state else self.journal.restage)(record, account, now)
        elif (parent := record.parent) is not None and parent in accounts:
            accounts[parent].note((signal, parent.state, parent.state, False), now)
            if isinstance(record, RecvSession | SendSession):
                accounts[parent].terms = record.peer.terms
        if source != state:
            self._counts.transitions[record.SPEC, source, signal, state] += 1
            if isinstance(record, Peer):
                _log_peer(record, signal, source)
            elif isinstance(record, RecvBuffer):
                _log_buffer(record, signal)
        elif account is None and record.parent is None:
            return  # Heartbeats would fill the trace of an idle endpoint.
        if self._tracer is not None:
            self._tracer.fired(record, signal, source, account, now)

    def recounted(self, record: Record, now: float) -> None:
        account = self.journal.accounts[record]
        if self.journal.note_moving(record, account, now) and self._tracer is not None:
            self._tracer.moved(record, account, now)

    def voted(self, record: Record, signal: str, now: float) -> None:
        account = self.journal.accounts[record]
        account.note((signal, record.state, record.state, True), now)
        self.journal.restage(record, account, now)
        if self._tracer is not None:
            self._tracer.voted(record, signal, account, now)

    def ended(self, record: Record, now: float) -> None:
        account = self.journal.accounts.get(record)
        if account is not None:
            self.journal.ended(record, now)
            self._counts.add_request(account)
            if account.reason is None:
                self.stragglers.note_success(account)
            elif account.reason is FailureReason.TRANSPORT_ERROR:
                self._log_once(account.cause)
            if _log.isEnabledFor(logging.DEBUG) and isinstance(record, Request):
                _log_ending(record, account)
        if self._tracer is not None:
            self._tracer.ended(record, account, now)

    def _log_once(self, cause: str) -> None:
        if cause not in self._logged:
            self._logged[cause] = None
            _log.warning("a transfer failed: %s", escaped(cause))
        if len(self._logged) > _REMEMBERED_CAUSES:
            del self._logged[next(iter(self._logged))]

    def _requests(self, request: HttpRequest) -> tuple[int, bytes]:
        if (source := self._source) is None:
            return 503, b"not running"
        wanted = dict(urllib.parse.parse_qsl(request.path.partition("?")[2], keep_blank_values=True)).get(
            "id"
        )
        listed = [
            ListedRequest.of(each, wanted is not None) for each in self.stories(wanted or "", MAX_LISTED)
        ]
        rank = source.manager.ctx.info.rank
        return 200, msgspec.json.encode(Listing(self._spec, rank, len(self.journal.accounts), listed))

    def _health(self, request: HttpRequest) -> tuple[int, bytes]:
        source = self._source
        problem = "not running" if source is None else source.error()
        if not problem:
            return 200, b"OK"
        # Anyone may ask, so a stranger is told nothing more.
        is_trusted = Access.of(self._config).trusts(request.connection)
        return 503, escaped(problem).encode() if is_trusted else b"not healthy"


def _log_user_error(name: str, error: BaseException) -> None:
    _log.error("%s, which a spec names, raised, so its request fails", escaped(name), exc_info=error)


def _log_peer(peer: Peer, signal: str, source: str) -> None:
    name, terms = escaped(peer.name), peer.terms
    if peer.state != "Connected":
        # A sender that is down is dialled again and again. Its requests fail with that cause.
        lost = source == "Connected" and signal in metrics.LOSSES
        message = "lost %s (%s), so its requests fail" if lost else "the link to %s ended (%s)"
        _log.log(logging.WARNING if lost else logging.DEBUG, message, name, signal)
    elif terms.refusal is not None:
        _log.warning("every request with %s will fail: %s", name, escaped(terms.refusal.detail))
    else:
        path = terms.paths[0]
        is_slower = peer.ctx.config.rdma_device is not None and path.carrier == "TCP"
        level = logging.WARNING if is_slower else logging.INFO
        _log.log(level, "linked to %s by %s (%s): %s", name, path.transport, path.path, escaped(terms.why))


def _log_buffer(buffer: RecvBuffer, signal: str) -> None:
    if buffer.state == "Fencing" and signal != "closing":
        message = "fencing the %s path (%s), as writes were never answered. Healthy transfers are retried"
        _log.warning(message, buffer.path, signal)
    elif buffer.state in ("Broken", "Unfenced"):
        _log.error("the %s path cannot be used: %s", buffer.path, escaped(buffer.error))


def _log_ending(request: Request, account: Account) -> None:
    cause = "" if account.reason is None else f" ({account.reason.name}: {escaped(account.cause)})"
    _log.debug(
        "request %r ended in %s after %d bytes%s", request.id, account.state, account.moved_bytes, cause
    )
