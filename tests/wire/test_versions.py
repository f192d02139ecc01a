import msgspec
import pytest

from reconciler.model.errors import ReconcilerError
from reconciler.model.policy import Policy
from reconciler.model.records import ResetOrder, Undo
from reconciler.wire.assignment import VERSION, Assignment, NodeConfig
from reconciler.wire.versions import decode
from tests.agent.node import order


def test_an_assignment_survives_json_and_says_its_version():
    reset = ResetOrder(3, (Undo(Policy("old", "cgpu"), must_succeed=False),), Policy())
    sent = Assignment(
        VERSION, "store", 7, NodeConfig(3, {"k": "v"}, reset=reset), (order("true", deadline=9.5),)
    )
    data = msgspec.json.encode(sent)
    assert data.startswith(b'{"version":1,')
    assert decode(data, Assignment, VERSION, "it") == sent


def test_a_newer_version_is_refused_before_its_shape_is_judged():
    with pytest.raises(ReconcilerError, match="the assignment has format version 2"):
        decode(b'{"version": 2, "replicas": "changed"}', Assignment, VERSION, "the assignment")
