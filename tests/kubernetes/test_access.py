"""A server's tokens, kept in a Secret."""

import pytest

from reconciler.backends.kubernetes.access import ClusterAccess
from reconciler.backends.kubernetes.api import KubeApi
from reconciler.backends.kubernetes.credentials import Credentials
from reconciler.backends.kubernetes.names import ACCESS
from reconciler.server.tls import fingerprint
from reconciler.store import access_file
from reconciler.store.access import AccessStore
from reconciler.wire.tokens import Token

pytestmark = pytest.mark.xdist_group("kubernetes")


def test_no_file_on_the_disk_vouches_for_a_token_in_the_secret(plane, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(access_file, "_COARSEST_CLOCK", -1)
    AccessStore(tmp_path / ACCESS).create_token("read")  # a state folder that is named like the Secret
    access = ClusterAccess(KubeApi(Credentials(kubeconfig=str(plane.config))), fingerprint)
    token = Token.parse(access.create_token("admin"))
    assert access.find(token).state(access.clock()) == "valid"
    access.revoke(token.id)
    assert access.recall(token) is None


def test_a_users_token_in_the_secret_says_who_calls(plane):
    def opened():
        return ClusterAccess(KubeApi(Credentials(kubeconfig=str(plane.config))), fingerprint)

    token = Token.parse(opened().create_token("user", "ana@example.org"))
    assert opened().find(token).caller == ("ana@example.org", "user")
