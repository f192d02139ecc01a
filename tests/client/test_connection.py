import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from reconciler.client.connection import Refused, Unavailable, call, connect
from reconciler.model.errors import ReconcilerError
from reconciler.server.tls import fingerprint, listen_settings
from reconciler.wire.tokens import Token
from tests.support.guarded import guarded_app, serving


@pytest.fixture
def app(tmp_path):
    return guarded_app(tmp_path / "state")


@pytest.fixture
def token(app):
    return app.state.access.create_token("read", pin=fingerprint(app.state.access.state_dir))


def certificate(folder):
    fingerprint(folder)
    return {"cert": folder / "tls/cert.pem", "key": folder / "tls/key.pem"}


def test_the_pin_is_checked_on_every_connection_before_anything_is_sent(app, token, tmp_path):
    with serving(app, force_tls=True) as url:
        client = connect(url, token)
        assert url.startswith("https:")
        assert call(client, "POST", "/read", content=b"abc").json() == 3
    other = guarded_app(tmp_path / "other")
    distrusted = pytest.raises(ReconcilerError, match="neither the one that the token pins")
    with closing(client), serving(other, httpx.URL(url).port, force_tls=True), distrusted as caught:
        call(client, "POST", "/read")
    assert not isinstance(caught.value, Unavailable)
    assert other.state.seen == []


def test_a_certificate_that_the_system_trusts_needs_no_pin(app, token, tmp_path, monkeypatch):
    own = certificate(tmp_path / "own")
    with serving(app, **own) as url:
        with connect(url, token) as client, pytest.raises(ReconcilerError, match="certificate"):
            call(client, "POST", "/read")
        monkeypatch.setenv("SSL_CERT_FILE", str(own["cert"]))
        for text in (token, token.rpartition(".")[0]):
            with connect(url, text) as client:
                assert call(client, "POST", "/read", content=b"abc").json() == 3


def test_failures_become_messages(app, token):
    with serving(app) as url:
        client = connect(url, token)
        with pytest.raises(Refused, match="needs the role admin") as caught:
            call(client, "POST", "/admin")
        assert caught.value.status == 403
        with pytest.raises(Refused, match="307"):
            call(client, "GET", "/moved")
        assert "/elsewhere" not in app.state.seen
    with closing(client), pytest.raises(Unavailable, match="can't reach"):
        call(client, "POST", "/read")


@pytest.mark.parametrize(
    "url",
    [
        "http://head.invalid",
        "http://192.0.2.1:80",
        "http://localhost.invalid",
        "head:8443",
        "",
        "https://",
        "ftp://localhost",
        "https://me:pw@head.invalid",
        "https://[",
        "https://localhost:99999",
        "https://a..b",
    ],
)
def test_an_unsafe_or_malformed_address_is_refused_with_nothing_sent(url):
    with pytest.raises(ReconcilerError, match=r"plain HTTP|address"):
        connect(url, Token.generate().text)


def test_only_loopback_is_served_in_plain(tmp_path):
    hosts = ("127.0.0.1", "::1", "localhost", "0.0.0.0", "::", "", "head")
    assert [listen_settings(tmp_path, host).scheme for host in hosts] == ["http"] * 3 + ["https"] * 4
    assert stat.S_IMODE((tmp_path / "tls/key.pem").stat().st_mode) == 0o600


def test_those_who_make_a_certificate_at_once_agree(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(fingerprint, [tmp_path] * 6))) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["tls"]


def test_a_bad_certificate_is_explained(tmp_path):
    one, two = certificate(tmp_path / "1"), certificate(tmp_path / "2")
    for key in (None, two["key"], tmp_path / "missing"):
        with pytest.raises(ReconcilerError, match="certificate"):
            listen_settings(tmp_path, "127.0.0.1", one["cert"], key)
