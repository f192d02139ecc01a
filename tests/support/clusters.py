"""A cluster for tests of the planner: a repo read by the real loader, and nodes that answer when told to."""

import dataclasses
import json
import tempfile
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.model import events as e
from reconciler.model.node_reports import ReplicaStatus, ResetStatus
from reconciler.model.observed import Observed, Target
from reconciler.model.plan import Start, Stop
from reconciler.model.prerequisites import Prerequisites, secret_key
from reconciler.model.records import Records
from reconciler.planning.apply_event import record
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import with_simulated_nodes
from reconciler.planning.step import advance, step
from reconciler.planning.world import World
from reconciler.repo.load import load
from reconciler.reports.explain import explain_job
from reconciler.reports.forecast import forecast
from tests.support.checker import check_plan, check_processes

HOUR, DAY = 3600, 86400
_EMPTY = tempfile.TemporaryDirectory(prefix="empty-repo-")


class Lab:
    working_folders = "stay"  # of the nodes that are added from now on

    def __init__(self):
        self.documents = {("Cluster", "lab"): {}}
        self.now = 1000.0
        self.log = []  # every event that `step` has committed
        self._observed = Observed(Target("lab", "local", ""), self.now, {}, Records())
        self._loaded = None

    # The repo

    def put(self, kind, name, **spec):
        """Adds a document, or changes these of its fields. None removes a field."""
        merged = self.documents.get((kind, name), {}) | spec
        self.documents[kind, name] = {key: value for key, value in merged.items() if value is not None}
        self._loaded = None
        return self

    def delete(self, kind, *names):
        for name in names:
            del self.documents[kind, name]
        self._loaded = None

    def pool(self, name="gpu", count=1, gpus=1, machine=(), **spec):
        """Nodes NAME-0, NAME-1…, in a pool of the same name."""
        self.put("SimulatedNode", name, count=count, gpus=gpus, **dict(machine))
        return self.put("NodePool", name, nodes=[f"{name}-*"], **spec)

    def projects(self, **quotas):
        for name, quota in quotas.items():
            self.put("Project", name, quota=quota)
        return self

    def job(self, job_id, gpus=1, resources=(), **spec):
        resources = ({"gpus": gpus} if gpus else {}) | dict(resources)
        project = job_id.partition("/")[0]
        self.documents.pop(("Job", job_id), None)
        return self.put("Job", job_id, project=project, command=["work"], resources=resources, **spec)

    def jobs(self, project, count, first=1, **spec):
        """a/a1, a/a2…"""
        for number in range(first, first + count):
            self.job(f"{project}/{project}{number}", **spec)
        return self

    def load(self):
        if self._loaded is None:
            lines = (
                json.dumps(
                    {
                        "apiVersion": "reconciler/v1",
                        "kind": kind,
                        "metadata": {"name": name.rpartition("/")[2]}
                        | {k: spec[k] for k in spec if k == "uid"},
                        "spec": {key: value for key, value in spec.items() if key not in ("uid", "owner")},
                    }
                )
                for (kind, name), spec in self.documents.items()
            )
            self._loaded = load(Path(_EMPTY.name), overlay={"all.yaml": "\n---\n".join(lines).encode()})
            if self._loaded.desired:
                desired = self._with_owners(self._loaded.desired)
                self._loaded = dataclasses.replace(self._loaded, desired=desired)
        return self._loaded

    def _with_owners(self, desired):
        """`job(..., owner=NAME)` gives a job an owner, as in a simulation, so that it can still be edited."""
        owners = {name: spec["owner"] for (_, name), spec in self.documents.items() if "owner" in spec}
        jobs = {
            job_id: replace(job, owner=owners[name]) if (name := job.matrix or job_id) in owners else job
            for job_id, job in desired.jobs.items()
        }
        return replace(desired, jobs=jobs)

    @property
    def desired(self):
        assert self.load().desired, self.load().diagnostics
        return self.load().desired

    def fair_share(self, **settings):
        return self.put("Cluster", "lab", fairShare=settings or None)

    # The planner

    @property
    def observed(self):
        known = self._observed.nodes
        found = with_simulated_nodes(replace(self._observed, at=self.now), self.desired)
        new = {
            name: replace(report, working_folders=self.working_folders)
            for name, report in found.nodes.items()
            if name not in known
        }
        self._observed = replace(found, nodes=found.nodes | new)
        return self._observed

    @observed.setter
    def observed(self, observed):
        self._observed = observed

    @property
    def records(self):
        return self._observed.records

    def checked_forecast(self):
        """The plan, the state that it ends in, and the rules that it breaks."""
        before = self.observed
        plan, world = forecast(self.desired, before, self.now, CALENDAR)
        after = world.observed()
        replan = forecast(self.desired, after, self.now, CALENDAR).plan
        return plan, after, check_plan(self.desired, before, plan, after, replan)

    def plan(self):
        plan, _, violations = self.checked_forecast()
        assert not violations, violations
        return plan

    def apply(self):
        """Every hook succeeds and every stopped job exits, at once. The plan is checked and returned."""
        plan, self._observed, violations = self.checked_forecast()
        assert not violations, violations
        return plan

    def after(self, seconds):
        """Applies, and then lets so much time pass."""
        self.apply()
        self.now += seconds
        return self

    def explain(self, job_id):
        present, stepped = (World(self.desired, self.observed, self.now, CALENDAR) for _ in range(2))
        advance(stepped, StepOptions())
        return explain_job(present, stepped, job_id, (), applied=True)

    def step(self, **options):
        """Takes one step from scratch and commits it. No node answers."""
        taken = step(self.desired, self.observed, self.now, CALENDAR, StepOptions(**options))
        records = self.records.copy()
        for event in taken.events:
            attempt = records.jobs[event.job].attempt if isinstance(event, e.Ended) else None
            record(records, event, self.now)
            for name in {each.node for each in attempt.placements} if attempt else ():
                if report := self._observed.nodes.get(name):
                    self.report(
                        name, replicas=tuple(r for r in report.replicas if r.serial != attempt.serial)
                    )
        self._observed = replace(self._observed, records=records)
        self.log += taken.events
        violations = check_processes(self.desired, self._observed, taken.actions)
        assert not violations, violations
        return taken

    def commit(self, events):
        """As `cancel` and `retry` do, between two steps."""
        records = self.records.copy()
        for event in list(events):
            record(records, event, self.now)
            self.log.append(event)
        self._observed = replace(self._observed, records=records)

    def settle(self, failing=(), **options):
        """Steps, with every node answering, until rest. `failing` maps nodes to the stage that fails."""
        actions = []
        for _ in range(1000):
            for job_id in self.stopping():
                self.exit(job_id, None, interrupted=True)
            for job_id in self.running():
                if self.records.jobs[job_id].attempt.folder_from:
                    self.tell(job_id, starting=True, folder_arrived=True)
            for name in self.records.nodes:
                self.answer(name, dict(failing).get(name))
            taken = self.step(**options)
            actions += taken.actions
            if not taken.events:
                return taken._replace(actions=actions)
        raise AssertionError(f"no rest: {self.log[-20:]}")

    def set_secrets(self, *names):
        """From now on exactly these are set, each as PROJECT/NAME."""
        known = self._observed.prerequisites.secrets or {}
        keys = (secret_key(*name.split("/")) for name in names)
        secrets = {key: known.get(key, self.now) for key in keys}
        self._observed = replace(self._observed, prerequisites=Prerequisites(secrets))
        return self

    # The nodes

    def report(self, name, **fields):
        nodes = self.observed.nodes
        self._observed = replace(self._observed, nodes=nodes | {name: replace(nodes[name], **fields)})

    def exit(self, job_id, code=0, rank=None, state="exited", **fields):
        """The replicas that are still running end, or only this rank. Silent nodes report nothing."""
        attempt = self.records.jobs[job_id].attempt
        for at, placement in enumerate(attempt.placements):
            report = self.observed.nodes.get(placement.node)
            if report is None or not report.ready or rank not in (None, at):
                continue
            found = {(each.serial, each.rank): each for each in report.replicas}
            if (old := found.get((attempt.serial, at))) is None or old.state == "running":
                found[attempt.serial, at] = ReplicaStatus(
                    attempt.serial, at, state, code, ended_at=self.now, **fields
                )
                self.report(placement.node, replicas=tuple(found.values()))

    def tell(self, job_id, rank=None, **fields):
        """What the running replicas report, or only this rank."""
        self.exit(job_id, None, rank, "running", **fields)

    def answer(self, name, failing=None, hooks=True):
        """The node acts on its record. With `hooks`, its reset ends: well, or at the `failing` stage."""
        node, report = self.records.nodes[name], self.observed.nodes[name]
        if not report.ready:
            return
        if report.serial < node.serial:
            self.report(name, serial=node.serial, carried_labels=node.labels)
        if (
            hooks
            and node.phase == "resetting"
            and not (report.reset and report.reset.serial == node.order.serial)
        ):
            status = ResetStatus(node.order.serial, "done", "verify")
            if failing:
                status = ResetStatus(node.order.serial, "failed", failing, f"the {failing} hook exited 3")
            self.report(name, reset=status)

    # What runs

    def running(self):
        """Each job's nodes, by rank."""
        return {
            job_id: [each.node for each in job.attempt.placements]
            for job_id, job in sorted(self.records.jobs.items())
            if job.attempt and not (job.attempt.stop or job.attempt.stranded)
        }

    def stopping(self):
        return [
            job_id for job_id, job in sorted(self.records.jobs.items()) if job.attempt and job.attempt.stop
        ]

    def counts(self):
        """Running jobs, by project."""
        return Counter(job_id.partition("/")[0] for job_id in self.running())


def starts(plan):
    return [action.job for action in plan.actions if isinstance(action, Start)]


def stops(plan):
    return [(action.job, action.reason) for action in plan.actions if isinstance(action, Stop)]


def reasons(plan):
    return {each.job: each.reason for each in plan.pending}


def story(plan):
    """Like ["cordon gpu-0", "stop a/a1"]."""
    return [
        f"{type(each).__name__.lower()} {getattr(each, 'node', None) or each.job}" for each in plan.actions
    ]
