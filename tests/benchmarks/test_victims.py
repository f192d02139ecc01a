"""The exhaustive search for victims, and its comparison with the planner."""

from itertools import combinations, permutations

import pytest

from benchmarks import victims
from benchmarks.__main__ import rows_of
from benchmarks.victim_cases import CLAIMANT, Case, CaseJob, random_case, work
from benchmarks.victims import Comparison, compare, planned
from reconciler.model.plan import Stop

OLD, YOUNG = CaseJob("a/old", 4, 0, 1, (0,), age=7200), CaseJob("a/young", 4, 8, 1, (1,), age=3600)
CASE = Case((4, 4), {"a": 4, "claimant": 4}, (OLD, YOUNG), CaseJob(CLAIMANT, 4, 0, 1))


def is_allowed_in_some_order(case, jobs):
    def may_stop(job, earlier):
        left = (each for each in case.running if each.project == job.project and each not in earlier)
        return sum(each.size for each in left) > case.quotas[job.project]

    return any(all(may_stop(job, order[:at]) for at, job in enumerate(order)) for order in permutations(jobs))


def test_the_search_agrees_with_trying_every_set_in_every_order():
    cases = [case for case in map(random_case, range(300)) if len(case.running) <= 6]
    assert {case.cheapest_victims() is None for case in cases} == {True, False}
    for case in cases:
        sets = (each for size in range(7) for each in combinations(case.running, size))
        works = [
            work(each) for each in sets if case.fits_without(each) and is_allowed_in_some_order(case, each)
        ]
        assert work(case.cheapest_victims() or ()) == min(works, default=0), case


def test_the_planner_sees_the_places_and_ages_of_the_case():
    (stop,) = (each for each in planned(CASE).actions if isinstance(each, Stop))
    assert (stop.job, stop.nodes, stop.gpu_hours) == ("a/young", ("gpu-1",), 4)
    assert compare(CASE) == Comparison((YOUNG,), (YOUNG,), "", 0)


def test_a_victim_within_quota_is_a_fault(monkeypatch):
    monkeypatch.setattr(victims, "planned", lambda _: planned(CASE))
    assert "within quota" in compare(CASE._replace(quotas={"a": 8, "claimant": 4})).fault


@pytest.mark.parametrize(
    ("cheapest", "chosen", "is_miss"),
    [((YOUNG,), (YOUNG,), False), ((YOUNG,), (OLD,), True), ((YOUNG,), (), True), (None, (), False)],
)
def test_what_counts_as_a_miss(cheapest, chosen, is_miss):
    assert Comparison(cheapest, chosen, "", 0).is_miss == is_miss


def test_the_benchmark_passes_its_own_checks(bench):
    assert {row.problem for row in rows_of("victims", bench)} == {""}
