"""One schedule, from the first request to the last close."""

import functools

from pdfsm._events import Failed
from pdfsm._lifecycles import shipped_machines
from tests.simulation import promises
from tests.simulation.clock import Clock, Violation
from tests.simulation.host import Host
from tests.simulation.network import Network
from tests.simulation.scenario import LINK_FAULTS, draw
from tests.simulation.tickets import TICKETS, KVReceive

_PATIENCE_S = 60.0
_QUIET_S = 0.5
"""Longer than any message or piece takes without a fault."""


@functools.cache
def shipped_edges():
    return promises.edges(shipped_machines())


def _instances(job):
    return [job.receiver, *(item.sender for item in job.items)]


def simulate(seed, transcript=None, machines=None):
    """Returns the finished run, or raises `Violation` or whatever the production code raised."""
    run = Run(draw(seed), seed, transcript, machines)
    run.serve()
    run.recover()
    run.shut_down()
    return run


class Run:
    def __init__(self, scenario, seed, transcript=None, machines=None):
        self.scenario, self.clock = scenario, Clock(seed, transcript)
        self.machines = machines or shipped_machines()
        self.allowed = promises.edges(machines) if machines else shipped_edges()
        self.taken = set()
        self.network = Network(self.clock, scenario)
        self.landings, self.pulled_at = {}, {}
        self.troubled = set()
        """The instances, pairs of instances and (room,) that a fault has touched."""
        self.tickets = {}
        """By job that has not ended."""
        self._numbers = self._pending = 0
        self._followers = {}
        self._shaky = set()
        """The jobs that reuse a room while news of its last use may still be about."""
        self._is_calm = not (scenario.faults or scenario.write_fault_rate)
        self.hosts = {each: Host(self, each) for each in (*scenario.senders, *scenario.receivers)}
        self.ranks = [rank for host in self.hosts.values() for rank in host.ranks]
        if transcript:
            self._introduce()

    def new_number(self):
        """Stands in for a random epoch or seed, and reads better."""
        self._numbers += 1
        return self._numbers * 1_000_000

    # The three phases.

    def serve(self, jobs=None):
        """Runs the jobs and their faults until each has ended on every live rank."""
        for job in jobs or self.scenario.jobs:
            self._pending += 1
            if job.after is None:
                self.clock.after(job.start_s, self._start, job)
            else:
                self._followers[job.after] = job
        for fault in () if jobs else self.scenario.faults:
            if not fault.at_write:
                self._pending += 1
                self.clock.at(fault.time_s, self._strike, fault)
        if not self.clock.run(lambda: not self._pending, _PATIENCE_S + 4 * self._pending):
            waiting = [
                f"{each} on {rank.name} is {share.request.state}, waiting for {share.request.waiting_for()!r}"
                for rank in self.ranks
                if rank.is_alive
                for each, share in rank.live.items()
            ]
            raise Violation("nothing hangs", "; ".join(waiting))

    def recover(self):
        """The faults stop. New requests must succeed, and then nothing of any request may be left."""
        scenario, clock = self.scenario, self.clock
        scenario.write_fault_rate = scenario.repeat_rate = 0
        faults, scenario.faults = scenario.faults, []
        if self.troubled or (any(job.flaw for job in scenario.jobs) and clock.chance(0.3)):
            self._wait_for(self._disturbance, "nothing hangs")
            clock.sleep(0.05)  # For the last goodbyes to arrive.
            clock.say("", "The faults have stopped.")
            self.troubled.clear()
            hit = [each for each in faults if each.kind != "pause"]
            pairs = {(each.receiver, each.sender): None for each in hit}
            job = clock.random.choice(scenario.jobs)
            pairs = pairs or [(job.receiver, job.items[0].sender)]
            self.serve([scenario.add_job(clock.random, 0, receiver, [sender]) for receiver, sender in pairs])
        self.settle()

    def settle(self):
        self._wait_for(self._leftover, "nothing leaks")
        for host in self.hosts.values():
            if len(host.free_pages) != host.instance.pages:
                raise Violation("nothing leaks", f"{host.name} lacks pages")
            for rank in host.ranks:
                promises.check_tables(rank)

    def shut_down(self):
        for host in self.hosts.values():
            for rank in host.ranks:
                host.call(rank, host.close_rank, rank)
        self._wait_for(self._leftover, "nothing leaks")

    def _wait_for(self, obstacle, promise):
        deadline_s = self.clock.now + _PATIENCE_S
        while problem := obstacle():
            if self.clock.now > deadline_s:
                raise Violation(promise, problem)
            self.clock.sleep(0.1)

    def _leftover(self):
        for rank in self.ranks:
            if rank.is_alive and (problem := promises.unfinished_business(rank)):
                return f"{rank.name} still has {problem}"
        return None

    def _disturbance(self):
        """A dead peer that nobody has noticed yet is none: the next request must get past it."""
        if self.clock.now < self.network.delayed_until_s:
            return "messages are held up, and even a dead rank's renew its lease"
        for host in self.hosts.values():
            if host.is_doomed or host.is_blocked:
                return f"{host.name} has not recovered"
        for rank in self.ranks:
            if rank.is_alive and (rank.is_frozen or (rank.host.is_doomed and rank.is_listening)):
                return f"{rank.name} is frozen or closing"
            for link, connection in rank.connections.items() if rank.is_listening else ():
                if connection.is_disturbed(link, self.clock.now):
                    return f"{rank.name} has a broken connection"
        return None

    # Jobs.

    def _start(self, job):
        clock, (send, receive) = self.clock, TICKETS[self.scenario.cargo]
        sides = [(send, self.hosts[item.sender], item) for item in job.items]
        sides.append((receive, self.hosts[job.receiver], None))
        suspects = sides
        if job.flaw in ("absent_rank", "late_rank"):
            suspects = [side for side in sides if len(side[1].ranks) > 1]
            job.flaw = job.flaw if suspects else None
        culprit = clock.random.choice(suspects or sides)
        clock.counts["requests"] += 1
        if job.flaw:
            clock.counts["fault", job.flaw] += 1
        clock.say("router", f"{job.name} flaw={job.flaw} rooms={[item.room for item in job.items]}")
        self.tickets[job] = []
        for side in sides:
            is_guilty = side is culprit or (job.flaw == "abort" and clock.chance(0.2))
            flaw = (job.flaw or ("queue" if job.queue_s else None)) if is_guilty else None
            ticket = side[0](self, job, *side[1:], flaw)
            self.tickets[job].append(ticket)
            clock.after(clock.jitter(0.1 if clock.chance(0.1) else 0.01), ticket.start)

    def rivals(self, job, item):
        """The items that a receiver cannot tell from its own."""
        if job.flaw != "collision" and job not in self._shaky and not self._is_troubled(job):
            return [item]
        return [each for other in self.scenario.jobs for each in other.items if each.room == item.room]

    def note_ended(self, ticket):
        job, tickets = ticket.job, self.tickets[ticket.job]
        if not all(each.is_over for each in tickets):
            return
        del self.tickets[job]
        self._pending -= 1
        is_sound = not self._is_troubled(job) and job not in self._shaky
        if is_sound:
            promises.check_endings(job, tickets)
        elif job.flaw is None and job not in self._shaky and self.troubled.isdisjoint(_instances(job)):
            promises.check_that_news_came(tickets[-1])
        if self._is_smooth() and (took_s := self.clock.now - ticket.created_s) > 2 * _QUIET_S:
            raise Violation("nothing hangs", f"{job.name} took {took_s:.2f} s with nothing to wait for")
        endings = [share.ending for share in tickets[-1].shares if share.ending]
        outcome = "receiver_gone" if not endings else "done"
        if endings and isinstance(endings[0], Failed):
            outcome = endings[0].reason.value
        self.clock.counts["outcome", outcome] += 1
        if follower := self._followers.pop(job, None):
            # News of a failure may still be on its way, or be kept for a side that never came.
            has_settled = job.flaw in ("abort", "mismatch", "stuck") and follower.start_s >= _QUIET_S
            if not is_sound or not (job.flaw is None or has_settled):
                self._shaky.add(follower)
            self.clock.after(follower.start_s, self._start, follower)

    def _is_smooth(self):
        """Whether nothing in the run has cause to wait for a timeout, or behind a long queue."""
        scenario = self.scenario
        is_quiet = self._is_calm and not self._shaky and len(scenario.jobs) <= 3
        return is_quiet and all(
            job.flaw in (None, "abort", "mismatch") and not job.queue_s for job in scenario.jobs
        )

    def _is_troubled(self, job):
        if job.flaw != "collision":
            return self._was_touched(job)
        room = job.items[0].room
        return any(self._was_touched(each) for each in self.scenario.jobs if each.items[0].room == room)

    def _was_touched(self, job):
        return job.receiver in self.troubled or any(
            not self.troubled.isdisjoint((item.sender, (item.sender, job.receiver), (item.room,)))
            for item in job.items
        )

    def check_progress_without_polls(self):
        for job, tickets in self.tickets.items():
            times = [share.handed_over_s for ticket in tickets for share in ticket.shares]
            is_due = None not in times and max(times) < self.clock.now - 2 * _QUIET_S
            is_fair = not self.troubled and job.flaw is None and job not in self._shaky
            if is_due and is_fair and isinstance(tickets[-1], KVReceive):
                for share in tickets[-1].shares:
                    if not share.is_over and not tickets[-1].is_in_place(share, job.items[0].content):
                        raise Violation("nothing hangs", f"the bytes of {job.name} waited for a poll")

    # Faults.

    def note_write(self):
        self.clock.counts["writes"] += 1
        for fault in self.scenario.faults:
            if fault.at_write == self.clock.counts["writes"]:
                self._pending += 1
                self.clock.after(self.clock.jitter(0.002), self._strike, fault)

    def abort_now(self, rank, request, at_sender=False):
        """Aborts a request while one of its pieces is under way, on either side."""
        share = rank.live.get(request.id)
        if share is not None and share.request is request:
            self.troubled.update((item.room,) for item in share.ticket.job.items)
            tickets = self.tickets[share.ticket.job]
            self.clock.random.choice(tickets[:-1] if at_sender else tickets).abort()

    def delay_news(self, sender, receiver):
        self.troubled.add((sender.host.instance, receiver.host.instance))
        for rank in sender.host.ranks:
            for connection in rank.connections.values():
                if connection.target in receiver.host.ranks:
                    connection.last_arrival_s = max(connection.last_arrival_s, self.clock.now + _QUIET_S)

    def _strike(self, fault):
        self._pending -= 1
        hosts = self.hosts[fault.sender], self.hosts[fault.receiver]
        if fault.kind in LINK_FAULTS:
            self.troubled.add((fault.sender, fault.receiver))
            self.network.disturb(fault.kind, hosts[0].ranks, hosts[1].ranks)
            return
        host = self.clock.random.choice(hosts)
        if fault.kind != "pause":
            self.troubled.add(host.instance)
            if host.instance.is_sender and host.instance.config.dp_rank == 0:  # It serves their routes.
                self.troubled.update(
                    each for each in self.scenario.senders if each.server == host.instance.server
                )
        {"pause": host.pause, "freeze": host.freeze, "crash": host.crash, "close": host.close}[fault.kind]()

    def write_off(self, rank):
        for ticket in [ticket for tickets in self.tickets.values() for ticket in tickets]:
            for share in ticket.shares:
                if share.rank is rank:
                    share.retire()

    def restart(self, earlier):
        host = self.hosts[earlier.instance] = Host(self, earlier.instance, earlier)
        self.ranks += host.ranks
        self.clock.fault("restart", host.name)

    def _introduce(self):
        scenario = self.scenario
        self.clock.say(
            "", f"{scenario.cargo}: {scenario.layers} layers, {scenario.heads} heads of {scenario.width}"
        )
        for each in self.hosts:
            self.clock.say(each.name, str(each))
