from reconciler.control.serving.progress_log import Journal
from reconciler.model.plan import Uncordon
from reconciler.model.progress import Tally


def test_progress_comes_in_order_and_only_old_tallies_are_dropped():
    journal, told = Journal(), []
    for step in range(200):
        told += [Uncordon(f"gpu-{step}"), Tally(step, 0, 0, ())]
    journal.add(told)
    assert (journal.since(journal.cursor), journal.since(journal.cursor + 5)) == ((), ())
    assert journal.since(journal.cursor - 7) == tuple(told[-7:])
    kept = journal.since(0)
    assert [each for each in kept if isinstance(each, Uncordon)] == told[::2]
    assert told[1] not in kept
