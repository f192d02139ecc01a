"""A server and its agents on a virtual clock, joined by a network that loses, repeats and delays messages.

python -m tests.simulation.world FIRST_SEED COUNT
"""

import shutil
import sqlite3
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from random import Random

from msgspec.json import decode, encode
from msgspec.structs import replace

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.backends.backups import backup, restore
from reconciler.backends.clock import WriterClock
from reconciler.control.applying.idle_watch import IdleWatch
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Received
from reconciler.model.wanted_jobs import wanted_jobs
from reconciler.planning.jobs import requests
from reconciler.planning.nodes.cordons import set_cordon
from reconciler.planning.nodes.forgetting import forget_node
from reconciler.planning.options import StepOptions
from reconciler.planning.step import Step, advance, waits
from reconciler.planning.world import World
from reconciler.wire.sync import SyncReply, SyncRequest
from tests.simulation.machines import USES, Crash, FakeMachine, boundaries
from tests.simulation.repo import RandomRepo
from tests.simulation.rules import Invariants, require
from tests.simulation.timed_repo import FastCalendar, TimedRepo
from tests.simulation.timed_rules import TimedInvariants
from tests.simulation.watched_rules import WatchedInvariants, WatchedTimedInvariants

TICK = 4
STORMY_TICKS = 14
CALM_TICKS = 8  # after the storm, before every `cron` is taken out
CALENDAR = FastCalendar()
PATIENCE = 400  # ticks, for a cluster that is left alone to come to rest
CLOCK_STEPS = (7200, -7200, 40 * 86_400, -40 * 86_400)
_RULES = (Invariants, WatchedInvariants), (TimedInvariants, WatchedTimedInvariants)
_IN_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


class CrashSimulation:
    """One seeded run: the real server and agent code, on fake machines, with faults injected at random."""

    def __init__(self, seed, folder, is_timed, is_watched):
        self.random = random = Random(seed)
        self.folder, self.state = folder, folder / "state"
        self.now = self.server_started = 1_800_000_000.0  # the true time, which no clock shows for sure
        self.skew = 0  # of the server's clock
        names = [f"n{number}" for number in range(random.choice([2, 2, 3]))]
        self.has_people = seed % 3 == 1
        self.old_agents = [(), (), names[:1], names][seed % 4]  # they move no working folder
        self.machines = {name: FakeMachine(self, name, random.choice([0, -5000, 86_400])) for name in names}
        self.here = None  # the machine whose agent is running
        self.is_timed, self.clock_was_set_back = is_timed, False
        self.repo = (
            TimedRepo(random, names, lambda: self.now + self.skew) if is_timed else RandomRepo(random, names)
        )
        self.is_watched, self.idle_watch = is_watched, None  # it has an `idleTimeout` and a health check
        if is_watched:
            self.repo.watch()
        self.rules = _RULES[is_timed][is_watched](self)
        self.backend = self.clock = self.in_force = self.observed = None
        self.lease = ExitStack()
        self.down_until = self.full_until = 0
        self.checked = 0  # the last event that the rules have seen
        self.in_flight = []
        self.noise = self.crash_rate = 0.0
        self.writes = 0  # each counts twice: just before, and just after
        self.crash_at = None
        self.has_backup = False
        self.rested_at, self.wake_at = None, 0
        self.sequences = Counter()  # by session, the highest that reached a server
        self.before_upgrade = None  # the records, until a server has started on the older format

    def live_jobs(self):
        return [
            each for machine in self.machines.values() for each in machine.processes.values() if each.is_job
        ]

    def write(self, side, act):
        if side == "server" and self.full_until > self.now:
            raise sqlite3.OperationalError("database or disk is full")
        self._may_crash(side)
        result = act()
        self._may_crash(side)
        return result

    def _may_crash(self, side):
        self.writes += 1
        if self.writes == self.crash_at or (self.crash_rate and self.random.random() < self.crash_rate):
            self.rules.seen[f"crash: {side}"] += 1
            raise Crash

    def tick(self):
        """Returns whether the planner did anything."""
        self.now += TICK
        due = [each for each in self.in_flight if each[0] <= self.now]
        self.in_flight = [each for each in self.in_flight if each[0] > self.now]
        for _, machine, kind, body in due:
            self._deliver(machine, kind, body)
        for machine in self.machines.values():
            machine.run_processes()
            if self.is_watched:
                machine.take_sample(TICK)
            self._sync(machine)
        return self._serve()

    # The agents and the network

    @contextmanager
    def _on(self, machine):
        self.here = machine
        try:
            yield
        except Crash:
            machine.kill_agent(self.random.choice([0, 0, 8]))

    def _sync(self, machine):
        """A heartbeat, and at once another where the reply to it was news."""
        for is_first in (True, False):
            request = None
            with self._on(machine):
                if machine.session is None and machine.down_until <= self.now:
                    machine.start_agent()
                if machine.session and is_first:
                    machine.run_threads()
                if machine.session and (is_first or machine.session.has_news()):
                    request = machine.session.request()
            if request:
                self._send(machine, SyncRequest, encode(request))

    def _send(self, machine, kind, body):
        fate = self.random.random() / self.noise if self.noise else 3
        if 1 <= fate < 3:
            self.in_flight.append((self.now + self.random.choice([1, 4, 8, 24]), machine, kind, body))
        if fate >= 2:  # so it is lost, late, repeated or just delivered
            self._deliver(machine, kind, body, is_fresh=True)

    def _deliver(self, machine, kind, body, is_fresh=False):
        if machine.cut_off_until > self.now:
            return
        message = decode(body, type=kind)
        if kind is SyncReply:
            with self._on(machine):
                if machine.session:
                    machine.session.receive(message)
        elif self.backend:
            reply = self.backend.sync(machine.name, message)
            is_newest = message.sequence > self.sequences[message.session]
            self.sequences[message.session] = max(message.sequence, self.sequences[message.session])
            if is_newest and is_fresh and message.ticket == reply.ticket:
                self.rules.in_touch[machine.name] = self.now
            self.rules.outage.clear()
            self._send(machine, SyncReply, encode(reply))

    # The server

    @contextmanager
    def _server(self):
        try:
            yield
        except Crash:
            self.kill_server(self.random.choice([0, 0, 8]))
        except ReconcilerError as error:
            require("disk is full" in error.message, f"the server fails only for its disk: {error.message}")
            self.rules.seen["full disk"] += 1

    def kill_server(self, seconds):
        if self.backend:
            self.lease.close()
            self._read_events()
        self.backend, self.down_until = None, self.now + seconds

    def _read_events(self):
        for logged in self.backend.events(after=self.checked):
            self.rules.stored(logged)
            self.checked = logged.serial

    def _start_server(self):
        self.clock = WriterClock(lambda: self.now + self.skew, lambda: self.now)
        starting = AgentsBackend(self.state, "", self.clock)
        self.lease.enter_context(starting.lease())
        self.backend, self.server_started, self.wake_at = starting, self.now, 0
        self.idle_watch = IdleWatch()
        self.rules.server_starts(self.before_upgrade, starting)
        self.before_upgrade = None

    def _serve(self):
        if self.backend is None and self.down_until <= self.now:
            with self._server():  # taking the lease may write, so it may crash too
                self._start_server()
        if self.backend is None:
            return True
        backend, did_something = self.backend, False
        with self._server():
            wanted, stored = self.repo.accepted, backend.accepted()
            if stored != wanted:
                backend.accept(wanted, stored.desired.content_hash if stored else "")
            self.in_force = wanted
            if self.idle_watch.has_work and self.idle_watch.poll(backend.samples(), backend.now()):
                self.wake_at = 0
            for _ in range(50):
                self.observed = observed = backend.observe()
                inputs = _planner_inputs(wanted, observed)
                if inputs == self.rested_at and observed.at < self.wake_at:
                    return self._rest()
                taken = self._step(wanted.desired, observed)
                self.rules.after_step(observed, taken)
                if not taken.events:
                    self.rested_at, self.wake_at = inputs, taken.wake_at
                    return self._rest() or did_something
                backend.commit(taken.events, observed.at, observed.records.counters.serial)
                self._read_events()
                did_something = True
            require(False, "the planner comes to rest between two reports")
        return True

    def _step(self, desired, observed):
        world = World(desired, observed, observed.at, CALENDAR)
        measured = self.idle_watch.events(desired, observed, world.marked_idle, self.backend.samples)
        return Step(*advance(world, StepOptions(back_off=True), measured), waits(world), world.next_wake())

    def _rest(self):
        if not self.observed.paused:
            self.rules.at_rest(self.observed)
        return self._wait() or bool(self.observed.paused)

    def _wait(self):
        """Returns whether that stored an event, as it does after a step of the clock."""
        checked, was_set = self.checked, self.clock.pending_step()
        self.backend.wait(0)
        if was_set:
            self._read_events()
        return self.checked != checked

    def forget(self, node):
        """An administrator gives up a silent machine. `replace_machine` follows once that is stored."""
        if (
            self.backend
            and (report := (observed := self.backend.observe()).nodes.get(node))
            and report.silent_since
        ):
            try:
                events = forget_node(observed, node)
            except ReconcilerError as refusal:
                require(
                    "has finished its part" in refusal.message, f"a silent node can be forgotten: {refusal}"
                )
                return
            with self._server():
                self.backend.commit(events, observed.at, observed.records.counters.serial)
                self._read_events()

    def replace_machine(self, name):
        old = self.machines[name]
        self.rules.disk_is_lost(old)
        shutil.rmtree(old.folder, ignore_errors=True)
        self.in_flight = [each for each in self.in_flight if each[1] is not old]
        self.machines[name] = FakeMachine(self, name, old.skew)
        self.machines[name].kill_agent(self.random.choice([4, 12]))
        self.has_backup = False  # it would describe the old machine

    def upgrade_server(self, seconds):
        """The server stops, and the next finds the state in an earlier format. Those remembered no removed job."""
        if not (self.backend and self.checked) or self.rules.submitted:
            return
        self.before_upgrade = self.backend.observe().records
        self.kill_server(seconds)
        version = self.random.choice([1, 2])
        with closing(sqlite3.connect(self.state / "state.db", isolation_level=None)) as connection:
            for table in ("summaries", "removed_jobs", "submissions", "owner_starts")[version - 1 :]:
                connection.execute(f"DROP TABLE {table}")
            connection.execute(f"PRAGMA user_version = {version}")
        self.rules.removals_are_forgotten()

    def toggle_cordon(self, node):
        if self.backend and node in (observed := self.backend.observe()).nodes:
            with self._server():
                events = set_cordon(observed, node, node not in self.rules.operator_cordons)
                self.backend.commit(events, observed.at, observed.records.counters.serial)
                self._read_events()

    def ask(self, what):
        """Somebody runs, cancels or retries a job."""
        if not (self.backend and (applied := self.backend.accepted())):
            return
        observed = self.backend.observe()
        jobs, records = wanted_jobs(applied.desired, observed.records), observed.records
        if what == "run" or not jobs:
            job = self.repo.random_job()
            job = replace(job, name=f"run{self.repo.runs}", uid=f"u{self.repo.runs}", owner="ana", cron="")
            self.rules.submitted[job.id], events = job, [Received(job.id, "ana", job)]
        else:
            job = jobs[self.random.choice(sorted(jobs))]
            decide = requests.cancel if what == "cancel" else partial(requests.retry, failed_only=False)
            try:
                events = list(decide(job, records, "ana"))
            except ReconcilerError as refusal:
                require("in the place of an earlier job" in refusal.message, f"{what} works: {refusal}")
                return
        with self._server():
            self.backend.commit(events, observed.at, records.counters.serial)
            self._read_events()

    def back_up(self):
        """Only with no transition to come: a restored store doesn't know of one that followed its backup."""
        records = self.observed.records.nodes if self.observed else {}
        if len(records) == len(self.machines) and self._is_set_up(records):
            backup(self.state, self.folder / "backup")
            self.has_backup = True

    def _is_set_up(self, records):
        repo = self.repo
        stored = self.backend and self.backend.observe().records.nodes == records
        return stored and all(
            (each.policy, each.maintenance_id, each.dirty) == (repo.policy, repo.maintenance, None)
            and each.pool
            for each in records.values()
        )

    def lose_the_disk(self):
        self.kill_server(self.random.choice([0, 8]))
        self.before_upgrade = None
        shutil.rmtree(self.state)
        rate, self.crash_rate, self.full_until = self.crash_rate, 0, 0
        restore(self.folder / "backup", self.state, lambda: self.now)
        self.crash_rate = rate
        records = AgentsBackend(self.state, "").observe().records
        self.checked = records.counters.serial
        self.rules.went_back_to(records)
        self.rules.seen["restore"] += 1

    # The weather

    def inject_fault(self, fault):
        random, now = self.random, self.now
        machine, seconds = random.choice(list(self.machines.values())), random.choice([4, 12, 24, 32])
        match fault:
            case "jobs":
                self.repo.change_jobs()
            case "nodes":
                self.repo.change_nodes()
            case "times":
                self.repo.change_times()
            case "run" | "cancel" | "retry":
                self.ask(fault)
            case "partition":
                machine.cut_off_until = now + seconds
            case "outage":
                self.rules.outage_begins()
                until = now + random.choice([20, 32, 32, 104])
                for each in self.machines.values():
                    each.cut_off_until = until
            case "forget":
                self.forget(machine.name)
            case "server's clock":
                if random.random() < 0.3:  # so that no server sees it happen
                    self.kill_server(0)
                self.skew += (jump := random.choice(CLOCK_STEPS) + 12 * self.is_timed)
                self.clock_was_set_back |= jump < 0
            case "agent's clock":
                machine.skew += random.choice(CLOCK_STEPS)
            case "upgrade" if random.random() < 0.6:
                self.upgrade_server(random.choice([0, seconds]))
            case "upgrade":
                machine.upgrade(random.choice([0, seconds]))
                self.rules.seen["upgrade: agent"] += 1
            case "reboot":
                machine.reboot(seconds)
            case "move" if jobs := self.live_jobs():  # a job has to start again, and not where it was
                machine = self.machines[random.choice(jobs).node]
                for name in sorted(self.rules.operator_cordons ^ {machine.name}):
                    self.toggle_cordon(name)
                machine.reboot(random.choice([0, 0, seconds]))
            case "agent":
                machine.kill_agent(random.choice([0, seconds]))
            case "server":
                self.kill_server(random.choice([0, seconds]))
            case "long stop":  # with no ticks meanwhile, which would only cost time
                self.kill_server(0)
                self.now += random.choice([24, 100])
            case "disk":
                random.choice([self, machine]).full_until = now + min(seconds, 12)
            case "hook":
                machine.failing = random.choice(["", "setup", "reset", "verify", "maintenance"])
            case "check":
                is_sick = not machine.is_sick
                for each in random.choice([[machine], self.machines.values()]):
                    each.is_sick = is_sick
            case "use" if jobs := self.live_jobs():
                random.choice(jobs).use = random.choice(USES[2:])
            case "sampler":
                machine.blind_until = now + random.choice([seconds, 40])
            case "cordon":
                self.toggle_cordon(machine.name)
            case "intruder" if machine.devices.foreign:
                machine.devices.foreign = ()
            case "intruder" if machine.name not in self.rules.cordoned:
                machine.occupy(random.randrange(2))
            case "backup" if self.has_backup and random.random() < 0.5:
                self.lose_the_disk()
            case "backup":
                self.back_up()

    def _choose_faults(self):
        """Some storms have only a few kinds, which then meet far more often than among all."""
        random = self.random
        faults = _FAULTS if random.random() < 0.5 else ["jobs", *random.sample(_FAULTS, 3)]
        faults = [*faults, *["run", "cancel", "retry"] * (1 + len(faults) // 12) * self.has_people]
        faults += ["times", "long stop"] * (1 + len(faults) // 16) * self.is_timed
        faults += ["check", "check", "use", "use", "sampler"] * (1 + len(faults) // 16) * self.is_watched
        count = len(faults) // 4 + self.is_timed
        return [*faults, *[random.choice(["backup", "nodes", "nodes", "nodes"])] * count]

    def storm(self, faults=()):
        random = self.random
        faults = faults or self._choose_faults()
        if "backup" in faults or random.random() < 0.7:  # else the storm hits the nodes' first set-up
            self.run_until(self.live_jobs, 12)
        self.noise, self.crash_rate = random.choice([0, 0.05, 0.15]), random.choice([0, 0.01, 0.04])
        for _ in range(STORMY_TICKS):
            for _ in range(random.choice([0, 1, 1, 1, 2])):
                self.inject_fault(random.choice(faults))
            self.tick()
        self.noise = self.crash_rate = 0
        for machine in self.machines.values():
            machine.failing, machine.is_sick, machine.devices.foreign = "", False, ()
        if self.is_timed:
            self.run_until(lambda: False, CALM_TICKS)
            self.repo.has_cron = False
            self.repo.commit()

    def run_until(self, condition, ticks):
        for _ in range(ticks):
            self.tick()
            if condition():
                break

    def come_to_rest(self):
        problem = "the planner never stopped"
        for _ in range(PATIENCE):
            if (
                not self.tick()
                and not (problem := self.rules.unfinished(self.observed))
                and not self.in_flight
            ):
                return
        require(False, f"the cluster comes to rest: {problem}")


_FAULTS = [
    *["jobs"] * 6,
    *["partition"] * 3,
    "outage",
    "forget",
    "server's clock",
    "agent's clock",
    "upgrade",
    "reboot",
    "agent",
    "server",
    "disk",
    "hook",
    "cordon",
    "intruder",
]


def _planner_inputs(accepted, observed):
    """Like a server, the simulation plans again only when this changes, or when the planner asked to be woken."""
    return accepted.desired.content_hash, observed.nodes, observed.records.counters.serial, observed.paused


@contextmanager
def simulated(seed, is_timed=False, is_watched=False):
    with tempfile.TemporaryDirectory(prefix="reconciler-simulation-", dir=_IN_MEMORY) as folder:
        world = CrashSimulation(seed, Path(folder), is_timed, is_watched)
        with boundaries(world), world.lease:
            yield world


def simulate(seed, faults=()):
    """Returns a count of what happened. With `faults`, there are no others."""
    is_timed = "times" in faults if faults else seed % 5 in (0, 2)
    is_watched = "check" in faults or "use" in faults if faults else seed % 7 in (1, 3, 5)
    with simulated(seed, is_timed, is_watched) as world:
        try:
            world.storm(faults)
            world.come_to_rest()
            world.rules.check_checkpoints()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        return world.rules.seen


def main(first, count):
    seen, failed = Counter(), 0
    for seed in range(first, first + count):
        try:
            seen += simulate(seed)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r}", flush=True)
        if (seed + 1 - first) % 500 == 0:
            print(f"{seed + 1 - first} seeds so far", flush=True)
    print(f"{count} seeds, {failed} failed: {dict(sorted(seen.items()))}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
