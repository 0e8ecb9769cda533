"""One start of a tensor-parallel group: its polls, its pages, and its deaths."""

from pdfsm._events import Bootstrapped
from tests.simulation import promises
from tests.simulation.clock import Violation
from tests.simulation.rank import Rank

_POLL_S = 0.005
_BLOCKED_S = 0.25


class Host:
    """Polls as `runtime/endpoint.py` does, and only when `wait` would return, so lost news means a hang."""

    def __init__(self, run, instance, earlier=None):
        self.run, self.instance, self.clock = run, instance, run.clock
        self.name = earlier.name + "'" if earlier else instance.name
        self.epoch = run.new_number()
        same_ports = (
            earlier and not any(rank.is_listening for rank in earlier.ranks) and run.clock.chance(0.5)
        )
        self.machine = earlier.machine if same_ports else self.name
        self.ranks = [Rank(self, index, (self.machine, 1 + index)) for index in range(instance.ranks)]
        self.free_pages = run.clock.random.sample(range(instance.pages), instance.pages)
        self.waiting = []
        """The tickets that wait for pages."""
        self.paused_until_s = 0.0
        self.is_doomed = self.is_blocked = False
        self._is_due = self._has_news = self._is_polling = False
        run.network.listeners.update({rank.node.card.address: rank for rank in self.ranks})
        if instance.is_sender:
            run.network.listings.setdefault(instance.server, {})[instance.config.dp_rank] = self

    # The scheduler's thread.

    def call(self, rank, function, *arguments):
        rank.backlog.append((function, arguments))
        self._resume(rank)

    def _resume(self, rank):
        while rank.backlog and not rank.is_frozen and (rank.is_alone or not self._is_polling):
            function, arguments = rank.backlog.popleft()
            if rank.is_alive:
                function(*arguments)

    def deal_pages(self):
        """Freed pages go out again first. A send ahead of `Bootstrapped` must leave enough for one behind."""
        reserve = -(-self.run.scenario.max_size // self.instance.page_size)
        for ticket in list(self.waiting):
            is_ahead = self.instance.is_sender and not ticket.is_bootstrapped
            if ticket.page_count + reserve * is_ahead <= len(self.free_pages):
                self.waiting.remove(ticket)
                ticket.take([self.free_pages.pop() for _ in range(ticket.page_count)])

    def wake(self):
        if not self._is_due:
            self._is_due = True
            self.clock.at(max(self.paused_until_s, self.clock.now) + self.clock.jitter(_POLL_S), self._poll)

    def _poll(self):
        self._is_due = False
        if self.clock.now < self.paused_until_s:
            self.wake()
            return
        for rank in self.ranks:
            if rank.is_alone and rank.is_alive and not rank.is_frozen:
                self._poll_alone(rank)
        if not self._is_polling and any(rank.is_alive and not rank.is_alone for rank in self.ranks):
            self._is_polling = True
            self._meet(self.clock.now + self.instance.config.group_timeout_s)

    def _poll_alone(self, rank):
        rank.feed()
        while rank.driver.votes:
            rank.driver.count([rank.driver.take_ballot()])
        rank.wake_if_owed()
        self._hand_out(rank)
        if rank.is_closing and not rank.driver.voters:
            rank.is_listening = False

    def _meet(self, deadline_s):
        self.is_blocked = any(rank.is_frozen for rank in self.ranks)
        if self._lacks_a_rank() or self.clock.now >= deadline_s:
            self._break_group()
        elif self.is_blocked:
            self.clock.after(_BLOCKED_S, self._meet, deadline_s)
        elif self._has_news:
            for rank in self.ranks:
                rank.feed()
            ballots = [rank.driver.take_ballot() for rank in self.ranks]
            self.clock.after(self.clock.jitter(_POLL_S / 2), self._count, ballots)
        else:
            self._end_poll()

    def _lacks_a_rank(self):
        return any(rank.is_alone or not rank.is_alive for rank in self.ranks)

    def _count(self, ballots):
        """If a rank dies during the exchange, it may still end well for some of the others."""
        is_whole = not self._lacks_a_rank()
        for rank in self.ranks:
            if is_whole or (rank.is_alive and not rank.is_alone and self.clock.chance(0.5)):
                rank.driver.now = self.clock.now
                rank.driver.count(ballots)
                rank.wake_if_owed()
        if not is_whole:
            self._break_group()
            return
        self._gather_rows()
        promises.check_agreement(self)
        for rank in self.ranks:
            self._hand_out(rank)
        self._end_poll()

    def _gather_rows(self):
        if len({tuple(request.id for request in rank.gathers) for rank in self.ranks}) > 1:
            raise Violation("ranks agree", f"the ranks of {self.name} would gather different requests")
        for requests in zip(*(rank.gathers for rank in self.ranks), strict=True):
            for items in zip(*(request.wanted for request in requests), strict=True):
                for index, source in enumerate(items):
                    shard = source.shape.shard(index, len(items))
                    rows = slice(shard.row_start, shard.row_start + shard.rows)
                    for target in items:
                        for ours, theirs in zip(target.memory.owner, source.memory.owner, strict=True):
                            if ours is not None:
                                ours[rows] = theirs[rows]
            for rank, request in zip(self.ranks, requests, strict=True):
                rank.submit(rank.node.signal, request, "gathered")
        for rank in self.ranks:
            rank.gathers.clear()

    def _end_poll(self):
        self._is_polling = False
        self._has_news = any(rank.driver.urgent for rank in self.ranks)
        for rank in self.ranks:
            self._resume(rank)
        if self._has_news or self._lacks_a_rank():
            self.wake()

    def _hand_out(self, rank):
        events, rank.driver.events = rank.driver.events, []
        if events and self.instance.is_sender:
            rank.published_halts = rank.node.halts
        for event in events:
            if self.clock.transcript:
                self.clock.say(rank.name, f"EVENT {event}")
            if event.request_id not in rank.live:
                raise Violation("one ending", f"{rank.name} got {event} for a request that is not live")
            if isinstance(event, Bootstrapped):
                rank.live[event.request_id].bootstrap()
            else:
                rank.live.pop(event.request_id).end(event)

    # Faults.

    def _break_group(self):
        for rank in self.ranks:
            rank.later(0, self._leave_group, rank)
        self._doom()

    def _leave_group(self, rank):
        if not rank.is_alone:
            rank.is_alone = True
            rank.gathers.clear()
            rank.submit(rank.node.leave_group, "its group failed")
            self._poll_alone(rank)
            self._resume(rank)

    def _some_ranks(self):
        return self.ranks if self.clock.chance(0.5) else [self.clock.random.choice(self.ranks)]

    def pause(self):
        duration_s = self.clock.random.choice((0.2, 1.5, 1.5, 5.5))
        self.clock.fault("pause", self.name, f"for {duration_s} s")
        self.paused_until_s = self.clock.now + duration_s
        self.clock.at(self.paused_until_s, self.run.check_progress_without_polls)

    def freeze(self):
        duration_s = self.clock.random.uniform(0.05, 3.5)
        for rank in self._some_ranks():
            self.clock.fault("freeze", rank.name, f"for {duration_s:.2f} s")
            rank.thaws_s = max(rank.thaws_s, self.clock.now + duration_s)
            rank.later(0, self._thaw, rank)
        self.wake()

    def _thaw(self, rank):
        self._resume(rank)
        self.wake()

    def crash(self):
        vanished = self.clock.chance(0.3)
        for rank in self._some_ranks():
            self.clock.fault("crash", rank.name)
            rank.is_alive, rank.is_listening, rank.vanished = False, False, vanished
            self.run.write_off(rank)
        self.wake()
        self._doom()

    def close(self):
        for rank in self._some_ranks():
            self.clock.fault("close", rank.name)
            self.call(rank, self.close_rank, rank)
        self._doom()

    def close_rank(self, rank):
        if not rank.is_closing:
            self.clock.say(rank.name, "close()")
            if rank.is_alone:
                self._poll_alone(rank)
            rank.is_closing = rank.is_alone = True
            self.paused_until_s = 0.0
            rank.submit(rank.node.close)
            self._poll_alone(rank)
            self.wake()

    def _doom(self):
        """A supervisor closes what is left of the group, and starts it again."""
        if not self.is_doomed:
            self.is_doomed = True
            delay_s = self.clock.jitter(self.clock.random.choice((0.02, 0.5)))
            for rank in self.ranks:
                self.clock.after(delay_s, self.call, rank, self.close_rank, rank)
            downtime_s = 6.0 if self.clock.chance(0.05) else self.clock.jitter(0.2)
            self.clock.after(delay_s + downtime_s, self.run.restart, self)
