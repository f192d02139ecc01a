"""Drives any back end through its protocol, standing in for the planner."""

import time

from reconciler.model import events as e
from reconciler.model.desired import AppliedRevision, Cluster, DesiredState, Revision, SimulatedMachine
from reconciler.model.hardware import GIB, Gpu, Hardware
from reconciler.model.jobs import Job, Launch, Request, Terms, run_hash
from reconciler.model.policy import NO_POLICY
from reconciler.model.records import Placement, ResetOrder
from reconciler.model.value import digest

PATIENCE = 30


def machines(*names):
    def hardware(name):
        gpus = tuple(Gpu(f"GPU-{name}-{index}", "A100", 80 * GIB) for index in range(2))
        return Hardware(64_000, 512 * GIB, gpus, simulated=True)

    return {name: SimulatedMachine(hardware(name)) for name in names}


def job(name, command, *, replicas=1, timeout=None, grace=5.0, request=None, **launch):
    launch = Launch(("sh", "-c", command) if isinstance(command, str) else tuple(command), **launch)
    terms = Terms(request or Request(gpus=1), replicas=replicas, timeout=timeout)
    return Job("p", name, terms, launch, run_hash(launch, terms.request, replicas, 1), grace_period=grace)


def accepted(jobs=(), nodes=("n0", "n1"), cluster="lab", pools=()):
    jobs, pools = {each.id: each for each in jobs}, {each.name: each for each in pools}
    content = digest((jobs, nodes, *pools.values()))
    desired = DesiredState(Cluster(cluster), content, pools=pools, jobs=jobs, machines=machines(*nodes))
    return AppliedRevision(desired, Revision("/repo", "abc"), 1.0)


def blocked_until(path):
    """A piece of shell that waits for a file."""
    return f"while [ ! -e '{path}' ]; do sleep 0.02; done"


class BackendDriver:
    def __init__(self, backend):
        self.backend = backend

    def accept(self, *jobs, **options):
        before = self.backend.accepted()
        self.backend.accept(accepted(jobs, **options), before.desired.content_hash if before else "")

    def records(self):
        return self.backend.observe().records

    def report(self, node="n0"):
        return self.backend.observe().nodes[node]

    def commit(self, *events):
        self.backend.commit(events, time.time(), self.records().counters.serial)

    def start_events(self, job, *placements):
        placements = placements or (Placement("n0", (0,)),)
        known = self.records().jobs.get(job.id)
        number = known.attempts + 1 if known else 1
        started = e.Started(job.id, number, job.terms, placements, job.grace_period, "default", 1.0)
        return [started] if known else [e.Submitted(job.id, job.run_hash, job.terms), started]

    def start(self, job, *placements):
        self.commit(*self.start_events(job, *placements))

    def run(self, job, *placements):
        """Accepts it alone, starts it, and returns the ends of its replicas."""
        self.accept(job)
        self.start(job, *placements)
        return self.ends(job)

    def stop(self, job):
        self.commit(e.StopOrdered(job.id, "suspended"))

    def acknowledge(self, job):
        self.commit(e.Ended(job.id, self.records().jobs[job.id].attempts, "stopped", "requeue", time.time()))

    def reset(self, target=NO_POLICY, undo=(), maintenance=None, node="n0"):
        order = ResetOrder(self.records().counters.serial + 1, tuple(undo), target, maintenance)
        self.commit(e.ResetOrdered(node, order))
        return order

    def statuses(self, job):
        observed = self.backend.observe()
        serial = observed.records.jobs[job.id].attempt.serial
        found = [each for report in observed.nodes.values() for each in report.replicas]
        return sorted((each for each in found if each.serial == serial), key=lambda each: each.rank)

    def until(self, check):
        deadline = time.monotonic() + PATIENCE
        while not (found := check()):
            assert time.monotonic() < deadline, f"it never happened: {self.backend.observe().nodes}"
            self.backend.wait(0.02)
        return found

    def ends(self, job):
        def ended():
            found = [each for each in self.statuses(job) if each.state != "running"]
            return len(found) == job.terms.replicas and found

        return self.until(ended)

    def reset_end(self, order, node="n0"):
        def ended():
            status = self.report(node).reset
            return status and status.serial == order.serial and status.state != "running" and status

        return self.until(ended)

    def log(self, job, attempt=1, rank=0):
        text, offset = b"", 0
        while chunk := self.backend.read_log(job.id, attempt, rank, offset):
            text, offset = text + chunk, chunk.next_offset
        return text.decode()

    def until_logged(self, job, text, **which):
        self.until(lambda: text in self.log(job, **which))
