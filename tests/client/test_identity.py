import stat

import pytest

from reconciler.client import identity
from reconciler.client.identity import AgentFolder
from reconciler.model.errors import ReconcilerError
from reconciler.store.access import AccessStore


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "MACHINE_ID", tmp_path / "machine-id")
    identity.MACHINE_ID.write_text("one\n")
    folder = AgentFolder(tmp_path / "agent")
    with folder.locked():
        folder.new_identity("gpu-0", "")
    return folder


def test_other_users_can_read_neither_the_credential_nor_the_logs(folder):
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder.credential.parent, folder.node)} == {0o700}


def test_a_folder_cloned_to_another_machine_is_refused(folder):
    assert folder.identity().node == "gpu-0"
    identity.MACHINE_ID.write_text("two\n")
    with pytest.raises(ReconcilerError, match="another machine"):
        folder.identity()


@pytest.mark.parametrize(("content", "error"), [("{", "damaged"), ('{"version": 2}', "format version 2")])
def test_a_credential_that_cannot_be_read_is_explained(folder, content, error):
    folder.credential.write_text(content)
    with pytest.raises(ReconcilerError, match=error):
        folder.identity()


def test_a_servers_folder_is_refused(tmp_path):
    AccessStore(tmp_path).create_token("read")
    with pytest.raises(ReconcilerError, match="state of a server"), AgentFolder(tmp_path).locked():
        pass
