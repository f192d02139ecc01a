"""What every back end promises about health checks."""

from reconciler.model import events as e
from reconciler.model.desired import Pool
from reconciler.model.policy import HealthCheck, Maintenance
from tests.backends.harness import BackendDriver


def check(name, script, interval=0.05, timeout=20.0):
    return HealthCheck(name, ("sh", "-c", script), interval, timeout)


def declare(driver, *checks):
    driver.accept(pools=[Pool("checked", health_checks=checks)])
    if "n0" not in driver.records().nodes:
        driver.commit(e.Relabelled("n0", "checked", {}, ()))


def failures(driver):
    return {each.name: each.failure for each in driver.report().checks}


def test_a_check_is_run_again_and_again_and_reports_how_it_ended(driver, tmp_path):
    broken, runs = tmp_path / "broken", tmp_path / "runs"
    runs.touch()
    gpus = check(
        "gpus", f"echo >>{runs}; [ ! -e {broken} ] || {{ seq 9999; echo $RECONCILER_NODE >&2; exit 3; }}"
    )
    declare(driver, gpus, check("slow", "sleep 60", interval=60, timeout=0.1))
    driver.until(lambda: failures(driver) == {"gpus": "", "slow": "timed out after 0.1s"})
    before, so_far = driver.report(), len(runs.read_text())
    driver.until(lambda: len(runs.read_text()) >= so_far + 2)
    assert driver.report() == before and not driver.report("n1").checks
    broken.touch()
    driver.until(lambda: failures(driver)["gpus"] == "exited 3")
    result = driver.report().checks[0]
    assert result.fingerprint == gpus.fingerprint
    assert result.output.endswith("9999\nn0\n") and len(result.output) < 10_000
    broken.unlink()
    driver.until(lambda: not failures(driver)["gpus"])
    declare(driver)
    driver.until(lambda: not failures(driver))


def test_a_check_overlaps_neither_itself_nor_a_reset(connect, tmp_path):
    trace = tmp_path / "trace"
    trace.touch()

    def lingering(name):
        ending = f"trap 'sleep 0.1; echo end >>{trace}; exit' TERM"
        return check("gpus", f"{ending}; echo {name} >>{trace}; sleep 60 & wait", timeout=60)

    def until_traced(driver, *words):
        driver.until(lambda: len(trace.read_text().split()) >= len(words))
        assert trace.read_text().split() == list(words)
        trace.write_text("")

    first, second = BackendDriver(connect()), BackendDriver(connect())
    with first.backend.lease():
        declare(first, lingering("old"))
        until_traced(first, "old")
    with second.backend.lease():
        declare(second, lingering("edited"))
        until_traced(second, "end", "edited")
        order = second.reset(maintenance=Maintenance("m", ("sh", "-c", f"echo reset >>{trace}")))
        second.commit(e.ResetEnded("n0", second.reset_end(order)))
        until_traced(second, "end", "reset", "edited")
        assert not failures(second)
        declare(second)
        until_traced(second, "end")
