from reconciler.control.serving.progress_log import ProgressLog
from reconciler.model.plan import Uncordon
from reconciler.model.progress import StepSummary


def test_progress_comes_in_order_and_only_old_tallies_are_dropped():
    log, added = ProgressLog(), []
    for step in range(200):
        added += [Uncordon(f"gpu-{step}"), StepSummary(step, 0, 0, ())]
    log.add(added)
    assert (log.since(log.cursor), log.since(log.cursor + 5)) == ((), ())
    assert log.since(log.cursor - 7) == tuple(added[-7:])
    kept = log.since(0)
    assert [each for each in kept if isinstance(each, Uncordon)] == added[::2]
    assert added[1] not in kept
