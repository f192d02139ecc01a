import pytest
import yaml

from reconciler.model.diagnostics import InvalidInput
from reconciler.model.errors import ReconcilerError
from reconciler.repo.agent_files import parse_labels, read_config, read_simulated
from tests.support.cli import doc


def test_a_config_file_keeps_text_and_places_paths_beside_itself(tmp_path):
    path = tmp_path / "agent.yaml"
    path.write_text("name: 010\nstate-dir: here\nallow-root: no\npass-env: A\naddress:\nlabels: {v: 1.10}\n")
    assert read_config(path) == {
        "name": "010",
        "state-dir": tmp_path / "here",
        "allow-root": False,
        "pass-env": ["A"],
        "labels": {"v": "1.10"},
    }


def test_every_mistake_in_a_config_file_has_its_line(tmp_path):
    path = tmp_path / "agent.yaml"
    path.write_text("state_dir: x\nallow-root: maybe\nlabels: {'a b': c}\nname: [x]\nserver: a\nserver: b\n")
    with pytest.raises(InvalidInput) as caught:
        read_config(path)
    assert [each.line for each in caught.value.diagnostics] == [1, 2, 3, 4, 6]
    assert "state-dir" in caught.value.diagnostics[0].hint


def test_labels_from_flags():
    assert parse_labels(["a=1, b=x=y,", "c="]) == {"a": "1", "b": "x=y", "c": ""}
    with pytest.raises(ReconcilerError, match="two values"):
        parse_labels(["a=1", "a=2"])


def test_one_simulated_node_serves_any_name_with_gpus_of_its_own(tmp_path):
    path = tmp_path / "node.yaml"
    path.write_text(yaml.safe_dump_all([doc("Cluster", "lab"), doc("SimulatedNode", "gpu", count=2, gpus=2)]))
    found = dict(read_simulated(path, name) for name in ("gpu-0", "gpu-1", "other"))
    assert list(found) == ["gpu-0", "gpu-1", "other"]
    assert len({gpu.uuid for machine in found.values() for gpu in machine.hardware.gpus}) == 6
