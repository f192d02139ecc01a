"""The GPU map's other colouring: by how busy each job keeps its GPUs."""

from bisect import bisect

from reconciler.control.inspecting import reads
from reconciler.server.dashboard.map_shapes import Paint
from reconciler.server.view_cache import CachedView

_BOUNDS = (0.05, 0.33, 0.66)


class UsePainter:
    """A `Painter`."""

    legend = (
        ("use-0", "under 5%"),
        ("use-1", "to 33%"),
        ("use-2", "to 66%"),
        ("use-3", "over 66%"),
        ("use-unknown", "unknown"),
    )

    def __init__(self, cached: CachedView) -> None:
        jobs = cached.read(reads.top).jobs
        self.is_simulated = any(each.simulated for each in jobs)
        self._levels = {
            (replica.node, gpu.index, job.job): (gpu.utilisation, replica.simulated)
            for job in jobs
            for replica in job.replicas
            for gpu in replica.gpus
        }

    def paint(self, node: str, index: int, job: str) -> Paint:
        level, is_simulated = self._levels.get((node, index, job), (None, False))
        if level is None:
            return Paint("use-unknown", "?", "use unknown")
        note = f"{level:.0%} busy" + " (simulated)" * is_simulated
        return Paint(f"use-{bisect(_BOUNDS, level)}", f"{100 * level:.0f}", note)
