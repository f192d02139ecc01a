"""A fleet tells its planner which secrets are set."""

import json
import threading
import time

from reconciler.control.inspecting.snapshots import read_snapshot
from reconciler.store import access_file
from reconciler.store.access import AccessStore
from tests.backends.harness import PATIENCE, job

NEEDS_HUB = job("a", "true", secrets={"TOKEN": "hub"})


def test_the_writer_and_a_reader_see_each_change_of_a_secret(connect, driver, state, monkeypatch):
    def seen():
        found = [each.observe().prerequisites for each in (driver.backend, reader)]
        assert found[0] == found[1]
        return found[0].unmet(NEEDS_HUB), found[0].secrets_set_at(NEEDS_HUB)

    reader, missing = connect(), ("the secret p/hub is not set", 0)
    assert seen() == missing
    AccessStore(state).set_secret("other", "hub", "value")
    assert seen() == missing
    for at in (100.0, 200.0):
        AccessStore(state, lambda at=at: at).set_secret("p", "hub", "value")
        assert seen() == ("", at)
    monkeypatch.setattr(access_file, "_COARSEST_CLOCK", 0.05)
    time.sleep(0.1)
    assert reader.observe().prerequisites is reader.observe().prerequisites  # the file isn't opened again
    AccessStore(state).delete_secret("p", "hub")
    time.sleep(0.1)
    assert seen() == missing


def test_setting_a_secret_ends_a_wait_once(driver, state):
    def waited(timeout):
        began = time.monotonic()
        driver.backend.wait(timeout)
        return time.monotonic() - began

    driver.accept()
    driver.until(lambda: waited(0.2) >= 0.2)
    setter = threading.Timer(0.2, AccessStore(state).set_secret, ("p", "hub", "value"))
    setter.start()
    assert waited(PATIENCE) < PATIENCE / 2
    assert driver.backend.observe().prerequisites.unmet(NEEDS_HUB) == ""
    setter.join()
    assert waited(0.6) >= 0.6


def test_where_the_secrets_cannot_be_read_none_counts_as_missing(driver, state):
    (state / "access.db").write_text("not a database" * 100)
    assert driver.backend.observe().prerequisites.unmet(NEEDS_HUB) == ""


def test_a_snapshot_tells_which_secrets_are_set_but_names_none(lab):
    lab.apply()
    AccessStore(lab.state, lambda: 100.0).set_secret("p", "hub", "hush")
    text, file = lab.run("snapshot").stdout, lab.top / "snapshot.json"
    assert "hub" not in text and "hush" not in text
    file.write_text(text)
    prerequisites = read_snapshot(file).prerequisites
    assert (prerequisites.unmet(NEEDS_HUB), prerequisites.secrets_set_at(NEEDS_HUB)) == ("", 100)
    assert prerequisites.unmet(job("b", "true", secrets={"TOKEN": "other"}))
    older = {key: value for key, value in json.loads(text).items() if key != "prerequisites"}
    file.write_text(json.dumps(older))
    assert not read_snapshot(file).prerequisites.unmet(job("b", "true", secrets={"TOKEN": "other"}))
