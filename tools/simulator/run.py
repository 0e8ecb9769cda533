"""One schedule, from the first request to the last close."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pdfsm.check.properties import Property, Violation
from tools.simulator import checks
from tools.simulator.affected import Affected
from tools.simulator.clock import Clock, Transcript
from tools.simulator.coverage import Coverage, shipped_coverage
from tools.simulator.host import Host, Scheduler
from tools.simulator.network import Network
from tools.simulator.process import Process
from tools.simulator.router import Router
from tools.simulator.scenario import Fault, Instance, RoutedRequest, Scenario
from tools.simulator.seeds import LINK_FAULTS, draw
from tools.simulator.work import WorkScheduler

_PATIENCE_S = 60.0
_UPDATE_S = 0.004


def simulate(seed: int, transcript: Transcript | None = None, coverage: Coverage | None = None) -> Run:
    """Returns the finished run, or raises `Violation`."""
    run = Run(draw(seed), seed, transcript, coverage)
    try:
        run.serve(run.scenario.requests)
        run.recover()
        run.settle()
        run.shut_down()
    except Violation:
        raise
    except Exception as error:
        raise Violation(Property.NO_EXCEPTION, repr(error)) from error
    return run


class Run:
    def __init__(
        self,
        scenario: Scenario,
        seed: int,
        transcript: Transcript | None = None,
        coverage: Coverage | None = None,
    ) -> None:
        self.scenario, self.clock, self.affected = scenario, Clock(seed, transcript), Affected()
        self.hosts: dict[Instance, Host] = {}
        self._versions: dict[Instance, int] = {}
        self._machines, self._network = (
            (coverage or shipped_coverage()).machines,
            Network(self.clock, scenario),
        )
        self._router = Router(self.clock, scenario, self.hosts, self.affected)
        self._work = work = WorkScheduler(self.clock, scenario, self._network, self.affected)
        work.on_transfer, work.abort, work.freeze = self._note_transfer, self._router.abort, self._freeze
        self._processes, self._faults_due = self._network.processes.values(), 0
        if transcript:
            shape = f"{scenario.layers} layers, {scenario.heads} heads of {scenario.width} cells"
            self.clock.say("", f"{scenario.payload}: {shape} of {scenario.cell_bytes} bytes")
            for path in scenario.paths:
                self.clock.say("", str(path))
        for instance in scenario.instances:
            self._start(instance, instance.name, instance.name)
        for time_s, instance, version in scenario.updates:
            self.clock.after(time_s, self._update, instance, version)
        for fault in scenario.faults:
            if not fault.at_transfer:
                self._strike_after(fault.time_s, fault)

    # The phases.

    def serve(self, requests: Sequence[RoutedRequest]) -> None:
        """Runs them, and the faults, until each has ended on every live rank. What hangs goes on hanging."""
        router = self._router
        for each in requests:
            router.add(each)
        if not self.clock.run(
            lambda: not (router.unended or self._faults_due), _PATIENCE_S + 4 * len(requests)
        ):
            waiting = [
                f"{each.where} is {each.request.state}, waiting for {each.request.waiting_for()!r}"
                for each in router.live_ranks()
                if each.request is not None
            ]
            raise Violation(Property.CAN_FINISH, "; ".join(waiting))

    def recover(self) -> None:
        """The faults stop, and new requests must succeed, even while some of what hung still hangs."""
        scenario, clock = self.scenario, self.clock
        had_work_faults = scenario.operation_fault_rate or scenario.call_fault_rate
        scenario.operation_fault_rate = scenario.call_fault_rate = scenario.noise_rate = 0
        pairs = {(each.receiver, each.sender): None for each in scenario.faults if each.kind != "pause"}
        scenario.faults = []
        for instance in scenario.receivers:
            instance.defect = None
        if self.affected.by_any_fault or (any(each.flaw for each in scenario.requests) and clock.chance(0.3)):
            if clock.chance(0.5):
                self._work.end_hung_work()
            self._wait_for(self._disturbance, Property.CAN_FINISH)
            clock.sleep(0.1)  # For the last goodbyes to arrive, and a broken buffer to be tried again.
            self._wait_for(self._disturbance, Property.CAN_FINISH)
            clock.say("", "The faults have stopped.")
            self._router.has_unnoticed_deaths = self.affected.by_any_fault
            self.affected.clear()
            if had_work_faults or not pairs:
                routed = clock.random.choice(scenario.requests)
                pairs[routed.receiver, routed.items[0].sender] = None
            self.serve(
                [scenario.add_request(clock.random, 0, receiver, [sender]) for receiver, sender in pairs]
            )

    def settle(self) -> None:
        """Nothing of any request may be left."""
        self._work.end_hung_work()
        self._wait_for(self._leftover, Property.NO_LEAK)
        for host in self.hosts.values():
            if len(host.free_pages) != host.instance.pages:
                raise Violation(Property.NO_LEAK, f"{host.name} lacks pages")
            for process in host.processes:
                checks.check_tables(process)

    def shut_down(self) -> None:
        for host in self.hosts.values():
            for each in host.schedulers:
                host.close(each)
        self._wait_for(self._leftover, Property.NO_LEAK)

    def _wait_for(self, obstacle: Callable[[], str | None], broken: Property) -> None:
        deadline_s = self.clock.now + _PATIENCE_S
        while problem := obstacle():
            if self.clock.now > deadline_s:
                raise Violation(broken, problem)
            self.clock.sleep(0.1)

    def _leftover(self) -> str | None:
        for each in self._processes:
            if each.is_alive and (problem := checks.leftover(each, self._network.listeners)):
                return f"{each.name} still has {problem}"
        return None

    def _disturbance(self) -> str | None:
        """A dead peer that nobody has noticed yet is none: the next request must get past it."""
        if problem := self._work.disturbance():
            return problem
        for host in self.hosts.values():
            if any(each.manager.error for each in host.processes):
                host.doom()
            if host.is_doomed or host.is_blocked:
                return f"{host.name} has not recovered"
        for each in self._processes:
            is_replaced = each not in self.hosts[each.instance].processes
            if each.is_alive and (each.is_frozen or (is_replaced and each.is_listening)):
                return f"{each.name} is frozen or closing"
            if each.is_alive and self.clock.now < each.refuses_until_s:
                return f"the transports of {each.name} raise"
            if each.is_alive and each.rank.invariants.transfers and self._work.has_hung_work():
                return f"{each.name} has not given up a transfer that hangs"
        return self._network.disturbance()

    # Starts and faults.

    def _start(self, instance: Instance, name: str, machine: str) -> None:
        clock, epoch = self.clock, 1 + len(self._processes)
        processes = [
            Process(
                clock, self.scenario, self._machines, instance, f"{name}.{index}", epoch, (machine, 1 + index)
            )
            for index in range(instance.ranks)
        ]
        for each in processes:
            each.after_turn = self._work.collect
        self._network.add(processes)
        self.hosts[instance] = Host(clock, name, processes)
        self.hosts[instance].on_down = self._restart
        for scheduler in self.hosts[instance].schedulers:
            scheduler.update(self._versions.get(instance, 0))
        if clock.transcript:
            clock.say(name, str(instance))

    def _restart(self, earlier: Host) -> None:
        name = earlier.name + "'"
        self.clock.fault("restart", name)
        self._affect(earlier.instance)
        same_ports = not any(each.is_listening for each in earlier.processes) and self.clock.chance(0.5)
        self._start(earlier.instance, name, earlier.processes[0].address[0] if same_ports else name)

    def _update(self, instance: Instance, version: int) -> None:
        self._versions[instance], host = max(version, self._versions.get(instance, 0)), self.hosts[instance]
        for index, each in enumerate(host.schedulers):
            self.clock.after(
                index * self.scenario.update_lag_s + self.clock.jitter(_UPDATE_S),
                host.call,
                each,
                each.update,
                version,
            )

    def _affect(self, instance: Instance) -> None:
        self.affected.add(instance)
        if instance.is_sender and instance.config.dp_rank == 0:  # It serves their routes.
            self.affected.instances.update(
                stage
                for each in self.scenario.senders
                if each.server == instance.server
                for stage in each.stages
            )

    def _note_transfer(self) -> None:
        for fault in self.scenario.faults:
            if fault.at_transfer == self.clock.counts["transfers"]:
                self._strike_after(self.clock.jitter(0.002), fault)

    def _strike_after(self, delay_s: float, fault: Fault) -> None:
        self._faults_due += 1
        self.clock.after(delay_s, self._strike, fault)

    def _strike(self, fault: Fault) -> None:
        self._faults_due -= 1
        clock = self.clock
        ends = [
            clock.random.choice(each.stages) if each.later_stages else each
            for each in (fault.sender, fault.receiver)
        ]
        hosts = self.hosts[ends[0]], self.hosts[ends[1]]
        if fault.kind in LINK_FAULTS:
            self.affected.add(*ends)
            self._network.disturb(fault.kind, hosts[0].processes, hosts[1].processes)
            return
        host = hosts[0] if fault.kind == "vanish" else clock.random.choice(hosts)
        if fault.kind == "pause":
            host.paused_until_s = clock.now + clock.random.choice((0.2, 1.5, 1.5, 5.5))
            clock.fault("pause", host.name, f"until {host.paused_until_s:.2f}")
            clock.at(host.paused_until_s, self._router.check_progress_without_polls)
            return
        self._affect(host.instance)
        duration_s, vanished = clock.random.uniform(0.05, 3.5), clock.chance(0.3)
        for each in host.schedulers if clock.chance(0.5) else [clock.random.choice(host.schedulers)]:
            clock.fault(fault.kind, each.name, f"for {duration_s:.2f} s" * (fault.kind == "freeze"))
            if fault.kind == "freeze":
                host.freeze(each, duration_s)
                continue
            if fault.kind == "refuse":
                each.process.refuses_until_s = clock.now + duration_s / 50
                continue
            if fault.kind in ("crash", "vanish"):
                self._crash(each, vanished or fault.kind == "vanish")
            host.close(each)
            host.wake()
            host.doom()

    def _freeze(self, process: Process, duration_s: float) -> None:
        host = self.hosts[process.instance]
        if process in host.processes:
            host.freeze(host.schedulers[host.processes.index(process)], duration_s)

    def _crash(self, scheduler: Scheduler, vanished: bool) -> None:
        process = scheduler.process
        if process.is_alive:
            process.is_alive, process.is_listening, process.vanished = False, False, vanished
            process.rank.crash()
            self._work.collect(process)
            for each in self._router.live_ranks():
                if each.process is process:
                    each.retire()
