"""Chooses where in the free room a job's replicas go.

A job goes back to its working folder if it can. Otherwise each replica takes the node on which it strands the
least GPU (see `packing`), among the nodes of the first of these kinds that has room for it:

1. nodes where it can start now, before those where a job is still exiting or a reset is under way;
2. nodes that aren't waiting for a rollout, have no PreferNoSchedule taint, and whose window won't open under the job;
3. nodes in racks that are in use, where some job needs a rack (`sameLabel`) or a label is called `rack`.

Where that breaks no whole node, it joins other jobs of its project. A node can be reclaimed whole only while every
project on it is beyond quota, so the fewer projects share one, the more nodes there are to choose the cheapest from.
"""

from collections.abc import Iterable, Iterator

from reconciler.model.jobs import Request, Terms
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.capacity import Node, ReplicaPlacement, less_all
from reconciler.scheduling.eligibility import Candidate
from reconciler.scheduling.state import SchedulerState

STRANDING_TOLERATED = 0.25
"""GPUs that a replica may strand, beyond the least, to be with other jobs of its project."""


def has_room(state: SchedulerState, terms: Terms, mask: int) -> bool:
    if terms.replicas == 1 and not terms.same_label:
        return state.capacity.fits(terms.request, mask)
    return any(
        state.capacity.count(terms.request, domain, terms.replicas) == terms.replicas
        for domain in state.nodes.domains(terms, mask)
    )


class Placer:
    """Picks free room for a job and takes it from the capacity index: for all of its replicas, or for none."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._capacity = state.capacity
        self._exiting = sum(node.bit for node in state.stopping_on)
        self._rack_labels = [key for key in state.racks.in_use if state.racks.named[key]]

    def note_stops(self, victims: list[Booking]) -> None:
        for victim in victims:
            self._exiting |= victim.mask

    def at_its_folder(self, job: Candidate, mask: int) -> list[ReplicaPlacement] | None:
        names, index = job.queued.folder_on, self._state.nodes
        if not job.queued.past.checkpoint_on:
            mask &= index.open  # it doesn't wait for a reset to end
        nodes = [node for name in names if (node := index.by_name.get(name)) and node.bit & mask]
        if len(nodes) != job.terms.replicas or len(index.domains(job.terms, index.mask_of(names))) > 1:
            return None
        return self._take_all(_fit(node, job.terms.request) for node in nodes)

    def anywhere(self, job: Candidate, mask: int) -> list[ReplicaPlacement] | None:
        terms = job.terms
        if job.queued.past.checkpoint_on:
            return self.at_its_folder(job, mask)
        if terms.replicas > 1 or terms.same_label:
            if not self._capacity.best(terms.request, mask):
                return None
            mask = self._domain(terms, mask, job.avoided)
        not_ready = self._exiting | self._state.nodes.arriving
        if terms.replicas == 1:
            if replica := self._best(job, mask, not_ready):
                self._capacity.take(replica)
            return [replica] if replica else None
        placed = self._take_all(self._best(job, mask, not_ready) for _ in range(terms.replicas))
        if placed or not mask & not_ready:
            return placed
        # To avoid the GPUs of an exiting job, a replica may have taken shares that another needed.
        return self._take_all(self._best(job, mask, 0) for _ in range(terms.replicas))

    def _take_all(self, replicas: Iterable[ReplicaPlacement | None]) -> list[ReplicaPlacement] | None:
        taken: list[ReplicaPlacement] = []
        for replica in replicas:
            if replica is None:
                for each in taken:
                    self._capacity.give(each)
                return None
            self._capacity.take(replica)
            taken.append(replica)
        return taken

    def _domain(self, terms: Terms, mask: int, avoided: int) -> int:
        """The nodes to put a gang on: those where it can start soonest, and then the tightest fit."""
        nodes, request, replicas = self._state.nodes, terms.request, terms.replicas
        ready = nodes.open & ~self._exiting

        def rank(domain: int) -> tuple[bool, bool, int]:
            now = self._capacity.count(request, domain & ready, replicas)
            best = self._capacity.count(request, domain & ready & ~avoided & ~nodes.waiting, replicas)
            free = sum(
                (each.mask & domain).bit_count() * each.free_gpus for each in self._capacity.fitting(request)
            )
            return now < replicas, best < replicas, free

        domains = nodes.domains(terms, mask)
        roomy = [each for each in domains if self._capacity.count(request, each, replicas) == replicas]
        return min(roomy, key=rank) if len(roomy) > 1 else sum(roomy)

    def _best(self, job: Candidate, mask: int, not_ready: int) -> ReplicaPlacement | None:
        nodes, request = self._state.nodes, job.terms.request
        tiers = [mask]
        if (nodes.waiting or job.avoided) and mask & (nodes.waiting | job.avoided):
            tiers[:0] = mask & ~nodes.waiting & ~job.avoided, mask & ~nodes.waiting
        if mask & not_ready:
            for tier in tiers:
                if node := self._best_node(job, tier & nodes.open & ~self._exiting):
                    return _fit(node, request)
                exiting = tier & nodes.open & self._exiting
                if exiting and (replica := next(self._beside_exiting_jobs(request, exiting), None)):
                    return replica
        for tier in tiers:
            if node := self._best_node(job, tier):
                return _fit(node, request)
        return None

    def _best_node(self, job: Candidate, mask: int) -> Node | None:
        request, capacity, racks = job.terms.request, self._capacity, self._state.racks
        for key in self._rack_labels:
            if capacity.best(request, mask & racks.in_use[key]):
                mask &= racks.in_use[key]
        if not (best := capacity.best(request, mask)):
            return None
        best = best & job.account.gpu_nodes or self._beside_its_project(job, mask, best) or best
        for in_use in racks.in_use.values():  # it costs nothing, and a gang may yet ask for any of them
            best = best & in_use or best
        return capacity.first_of(best)

    def _beside_its_project(self, job: Candidate, mask: int, best: int) -> int:
        """Its project's nodes that are nearly as good as the best, unless that is a whole node."""
        request, capacity = job.terms.request, self._capacity
        if not (request.gpus and (own := capacity.best(request, mask & job.account.gpu_nodes))):
            return 0
        node = capacity.first_of(best)
        extra = capacity.stranded(request, capacity.first_of(own)) - capacity.stranded(request, node)
        return own if node.free.slots != node.empty.slots and extra <= STRANDING_TOLERATED else 0

    def _beside_exiting_jobs(self, request: Request, mask: int) -> Iterator[ReplicaPlacement]:
        for node_class in self._capacity.fitting(request):
            for node in self._capacity.nodes_in(node_class.mask & mask):
                exiting = self._state.stopping_on.get(node, {}).values()
                if fitted := node.type.fit(
                    less_all(node.free, (r for each in exiting for r in each)), request
                ):
                    yield ReplicaPlacement(node, fitted[0])


def _fit(node: Node, request: Request) -> ReplicaPlacement | None:
    fitted = node.type.fit(node.free, request)
    return fitted and ReplicaPlacement(node, fitted[0])
