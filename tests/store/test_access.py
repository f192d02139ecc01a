import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from reconciler.backends.local.folder import default_state_dir
from reconciler.model.errors import ReconcilerError
from reconciler.store import access_file
from reconciler.store.access import AccessStore, AlreadyJoined, RevokedCredential
from reconciler.store.folders import default_server_dir
from reconciler.wire.tokens import Token


@pytest.fixture
def access(tmp_path):
    return AccessStore(tmp_path / "state")


def test_reading_creates_nothing(access):
    assert (access.grants(), access.secrets(), access.secret("a", "b")) == ([], [], None)
    assert access.find(Token.generate()) is None
    assert not access.state_dir.exists()


def test_a_token_is_stored_only_as_a_hash_in_a_private_file(access):
    token = Token.parse(access.create_token("read", "ci", pin="ab" * 32))
    assert (access.find(token).role, token.pin) == ("read", "ab" * 32)
    assert access.find(Token(token.id, "0" * 40)) is None
    assert token.secret.encode() not in access.path.read_bytes()
    assert token.secret not in repr(token)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (access.state_dir, access.path)] == [0o700, 0o600]


def test_expiry_and_revocation_are_seen_by_another_holder(tmp_path):
    token = Token.parse(AccessStore(tmp_path, lambda: 100).create_token("admin", "ci", 60))
    other = AccessStore(tmp_path)
    assert [other.find(token).state(now) for now in (159, 160)] == ["valid", "expired"]
    assert AccessStore(tmp_path).revoke("ci") == AccessStore(tmp_path).revoke(token.id)
    assert other.find(token).state(101) == "revoked"


def test_a_grant_is_recalled_only_while_no_write_can_have_changed_it(access, monkeypatch):
    token = Token.parse(access.create_token("read"))
    monkeypatch.setattr(access_file, "_COARSEST_CLOCK", 600)
    assert access.find(token) and access.recall(token) is None  # another write might get the same times
    monkeypatch.setattr(access_file, "_COARSEST_CLOCK", 0.05)
    time.sleep(0.06)
    assert access.find(token) == access.recall(token)
    assert access.recall(Token(token.id, "0" * 40)) is None
    AccessStore(access.state_dir).revoke(token.id)
    assert access.recall(token) is None
    time.sleep(0.06)
    assert access.recall(token) is None


@pytest.mark.parametrize("which", ["ci", "", "nobody"])
def test_revoking_never_guesses(access, which):
    for name in ("ci", "ci", ""):
        access.create_token("read", name)
    with pytest.raises(ReconcilerError):
        access.revoke(which)
    assert not any(grant.revoked_at for grant in access.grants())


def test_a_name_is_held_until_it_is_revoked_and_a_revoked_credential_stays_so(access):
    first, second = Token.generate(), Token.generate()
    for _ in range(2):
        access.join("gpu-0", first.id, first.digest)
    with pytest.raises(AlreadyJoined):
        access.join("gpu-0", second.id, second.digest)
    with pytest.raises(RevokedCredential):
        access.join("gpu-1", first.id, first.digest)
    access.revoke("gpu-0")
    with pytest.raises(RevokedCredential, match="revoked"):
        access.join("gpu-0", first.id, first.digest)
    access.join("gpu-0", second.id, second.digest)
    assert access.revoke("gpu-0").id == second.id


def test_many_write_at_once_from_nothing(access):
    with ThreadPoolExecutor(8) as pool:
        tokens = list(pool.map(lambda _: AccessStore(access.state_dir).create_token("agent"), range(24)))
    assert {grant.id for grant in access.grants()} == {Token.parse(token).id for token in tokens}


def test_a_secret_belongs_to_its_project_and_leaves_no_trace(access):
    access.set_secret("team-a", "hf", "the first value")
    access.set_secret("team-a", "hf", "zwölf\nlines")
    assert (access.secret("team-a", "hf"), access.secret("team-b", "hf")) == ("zwölf\nlines", None)
    assert b"lines" in access.path.read_bytes()
    access.delete_secret("team-a", "hf")
    assert not any(text in access.path.read_bytes() for text in (b"first value", b"lines"))


@pytest.mark.parametrize("value", ["", "a\0b", "\udcff", "x" * 70_000], ids=range(4))
def test_a_value_that_no_variable_can_hold_is_refused(access, value):
    with pytest.raises(ReconcilerError, match="secret's value"):
        access.set_secret("team-a", "hf", value)


def test_a_newer_or_damaged_file_is_refused(access):
    access.create_token("read")
    with closing(sqlite3.connect(access.path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(ReconcilerError, match="format version 99"):
        access.create_token("read")
    access.path.write_bytes(b"junk" * 500)
    with pytest.raises(ReconcilerError, match="damaged"):
        access.grants()


def test_the_default_folder_is_beside_the_clusters_and_none_of_them(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert default_server_dir().parent == default_state_dir(".server").parent
    assert default_server_dir() != default_state_dir(".server")


def test_a_users_token_needs_a_name_which_several_may_share(tmp_path):
    access = AccessStore(tmp_path)
    for name, problem in (
        ("", "needs a name"),
        ("ana maria", "not a valid name"),
        ("ana\n", "not a valid name"),
    ):
        with pytest.raises(ReconcilerError, match=problem):
            access.create_token("user", name)
    tokens = [Token.parse(access.create_token("user", "j.doe+gpu@example.org")) for _ in range(2)]
    assert {access.find(each).caller for each in tokens} == {("j.doe+gpu@example.org", "user")}
