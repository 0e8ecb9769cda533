"""The way to a peer's registered memory: `specs/connection.toml`."""

from __future__ import annotations

from pdfsm.fsm.record import Record, action, guard
from pdfsm.protocol.link.commands import CancelJob, Connect, Disconnect, Job, PlanAhead, Read
from pdfsm.protocol.link.context import Context

_CANCELLED = "it was cancelled"


class Connections:
    """Those of one link. After a fallback or a failure, an earlier one still ends the jobs that it has."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.live: list[Connection] = []

    def submit(self, job: Job, signal: str = "submitted") -> None:
        if job.is_cancelled:
            self.fail(job, _CANCELLED)
            return
        job.connection = None
        for each in self.live:
            if each.path == job.path and each.descriptor != job.descriptor:
                self.ctx.signal(each, "given_up", "the peer has replaced its memory")
            elif each.path == job.path and "usable" in each.sets:
                job.connection = each
        if job.connection is None:
            if signal == "foreseen":  # A connect may hang, and only a job that waits for it would give it up.
                return
            self.live.append(connection := Connection(self, job))
            job.connection = connection
            self.ctx.start(connection, "wanted")
        self.ctx.signal(job.connection, signal, job)

    def is_waiting(self, job: Job) -> bool:
        """Then it has touched no memory, and a range that gets an error now is left out of it."""
        return any(job in each.waiting for each in self.live)

    def fail(self, job: Job, why: str) -> None:
        job.error = why
        self.ctx.signal(job.owner, "copied", job)

    def give_up(self, why: str) -> None:
        for each in self.live[:]:
            self.ctx.signal(each, "given_up", why)


class Connection(Record):
    __slots__ = ("ctx", "descriptor", "in_doubt", "link", "others", "path", "running_jobs", "waiting")

    SPEC = "connection"
    SIGNALS = frozenset({
        "wanted", "connected", "disconnected", "refused", "foreseen", "submitted", "ended", "lost",
        "cancelled",
        "given_up",
    })  # fmt: skip
    SETS = frozenset({"usable"})

    def __init__(self, others: Connections, job: Job) -> None:
        super().__init__()
        assert job.descriptor is not None
        self.ctx, self.others = others.ctx, others
        self.link, self.path, self.descriptor = job.link, job.path, job.descriptor
        self.waiting: list[Job] = []
        self.running_jobs: dict[Job, None] = {}
        self.in_doubt: list[Job] = []
        """They may touch this rank's memory until the connection is closed, so they keep it allocated."""

    def release(self) -> None:
        self.others.live.remove(self)
        self.in_doubt = []

    @guard
    def is_idle(self) -> bool:
        return not self.running_jobs

    @guard
    def has_failed(self, job: Job) -> bool:
        return job.error is not None

    @action
    def connect(self) -> None:
        self.ctx.command(Connect(self, self.path, self.descriptor))

    @action
    def disconnect(self) -> None:
        self.ctx.command(Disconnect(self, self.in_doubt))

    @action
    def keep_job(self, job: Job) -> None:
        job.may_move = False  # Or else it could go from one new connection to the next for ever.
        self.waiting.append(job)

    @action
    def plan_job(self, job: Job) -> None:
        self.ctx.command(PlanAhead(job))

    @action
    def start_job(self, job: Job) -> None:
        self.running_jobs[job] = None
        self.ctx.command(job)

    @action
    def start_waiting(self) -> None:
        for job in self._take_waiting():
            self.start_job(job)

    @action
    def end_job(self, job: Job) -> None:
        del self.running_jobs[job]
        if job.in_doubt:
            self.in_doubt.append(job)
        if not (job.in_doubt and isinstance(job, Read)):
            self.ctx.signal(job.owner, "copied", job)

    @action
    def report_reads(self) -> None:
        for job in self.in_doubt:
            if isinstance(job, Read):
                self.ctx.signal(job.owner, "copied", job)

    @action
    def move_job(self, job: Job) -> None:
        self.running_jobs.pop(job, None)
        job.error = None
        self.others.submit(job)

    @action
    def move_waiting(self) -> None:
        for job in self._take_waiting():
            self.others.submit(job)

    @action
    def cancel_job(self, job: Job) -> None:
        self.ctx.command(CancelJob(job))

    @action
    def cancel_jobs(self) -> None:
        for job in self.running_jobs:
            self.cancel_job(job)

    @action
    def fail_cancelled(self, job: Job) -> None:
        self.waiting.remove(job)
        self.others.fail(job, _CANCELLED)

    @action
    def fail_waiting(self, why: str) -> None:
        for job in self._take_waiting():
            self.others.fail(job, why)

    @action
    def fail_unusable(self, why: str) -> None:
        for job in self.waiting:
            job.unusable = True
        self.fail_waiting(why)

    def _take_waiting(self) -> list[Job]:
        jobs, self.waiting = self.waiting, []
        return jobs
