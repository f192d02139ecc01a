"""When a job's checkpoints count: only where it can get back to them.

A checkpoint on shared storage is always in reach. One in the job's working folder is in reach if the folder can
follow the job to other nodes. One that can't follow, as it is too large or its node can't send it, is in reach only
while the same nodes can take the job again. Then a stop loses little, and the job waits for those nodes. Otherwise all
its work is at risk, and it may start anywhere.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from reconciler.model.desired import Cluster
from reconciler.model.jobs import Job, Terms
from reconciler.model.node_reports import NodeReport
from reconciler.model.prerequisites import Prerequisites
from reconciler.model.records import Records
from reconciler.model.selectors import selects
from reconciler.model.taints import untolerated
from reconciler.planning.nodes.goals import Goal
from reconciler.planning.nodes.node_info import goal_info, unusable_gpus
from reconciler.scheduling.state import SchedulerState


@dataclass(slots=True)
class Checkpoints:
    """Says whether a job could resume from its checkpoint, and so how much work a stop would lose."""

    state: SchedulerState
    cluster: Cluster
    records: Records
    reports: Mapping[str, NodeReport]
    goals: Mapping[str, Goal]
    prerequisites: Prerequisites

    def interval(self, job: Job, nodes: Sequence[str]) -> float:
        """The most running time that a stop on these nodes loses."""
        interval = self.state.checkpoint_interval(job)
        if interval == inf or job.launch.has_outside_storage:
            return interval
        return interval if self._can_follow(job, nodes) or self._can_return(job, nodes) else inf

    def waits_for(self, job: Job, nodes: tuple[str, ...], longest_run: float) -> tuple[str, ...]:
        """These nodes, if the job has run long enough to have a checkpoint that only they have."""
        if not self._is_in_its_folder(job, longest_run) or len(nodes) != job.terms.replicas:
            return ()
        # Other nodes' GPUs would stand idle for as long as one of these is silent, as during a reboot.
        if self._can_follow(job, nodes) and all(self.reports[name].silent_since is None for name in nodes):
            return ()
        return nodes if self._can_return(job, nodes) else ()

    def needs_a_fill(self, job: Job, nodes: tuple[str, ...], longest_run: float) -> bool:
        """Whether it may start only on a node that fetches its upload, or the checkpoint that these nodes have."""
        return bool(job.launch.upload) or (
            self._is_in_its_folder(job, longest_run) and self._can_follow(job, nodes)
        )

    def why_cant_send(self, name: str) -> str:
        """Empty if the node can send a working folder, or will once it is back from a silence."""
        report, record = self.reports.get(name), self.records.nodes.get(name)
        if report is None or (record is None and report.silent_since is not None):  # it will never be lost
            return f"{name} is gone"
        if record and record.lost:
            return f"{name} is lost"
        return f"the agent of {name} is too old to send it" if report.working_folders == "stay" else ""

    def _is_in_its_folder(self, job: Job, longest_run: float) -> bool:
        return longest_run >= self.state.checkpoint_interval(job) and not job.launch.has_outside_storage

    def _can_follow(self, job: Job, nodes: Iterable[str]) -> bool:
        record = self.records.jobs.get(job.id)
        if (staying := self.prerequisites.staying_folders) is not None:  # a claim needs no node to send it
            return not (record and record.serial in staying)
        return not (record and record.folder_stays) and not any(map(self.why_cant_send, nodes))

    def _can_return(self, job: Job, nodes: Iterable[str]) -> bool:
        """A cordon or a reset passes. A node that is lost, or is to stay drained, may never come back."""
        names = list(nodes)
        for name in set(names):
            record, goal = self.records.nodes.get(name), self.goals.get(name)
            if not record or not goal or record.lost or goal.settings.state == "drained":
                return False
            if not self.will_take(name, job.terms, names.count(name)):
                return False
        infos = [goal_info(self.reports[name], self.goals[name]) for name in set(names)]
        key = job.terms.same_label
        return len({(info.group, key and info.labels.get(key)) for info in infos}) == 1

    def will_take(self, name: str, terms: Terms, replicas: int = 1) -> bool:
        """Whether the node, once it is as the repo wants it and empty, could take so many replicas."""
        report, goal, record = self.reports[name], self.goals[name], self.records.nodes.get(name)
        info = goal_info(report, goal)
        repelling = untolerated(info.taints, terms.tolerations + self.cluster.default_tolerations)
        node_type = self.state.nodes.type_of(info)
        broken = unusable_gpus(report, record, goal, lasting_only=True) if record else {}
        empty = node_type.without(frozenset(broken), report.reserved_cpu, report.reserved_memory)
        return (
            info.group is not None
            and selects(terms.constraints + self.cluster.default_constraints, info.labels)
            and (not terms.same_label or terms.same_label in info.labels)
            and all(taint.effect == "PreferNoSchedule" for taint in repelling)
            and node_type.count(empty, terms.request, replicas) == replicas
        )
