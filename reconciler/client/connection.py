"""HTTP calls to a server. Every failure becomes a `ReconcilerError` with a cause and a hint."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx
import msgspec

from reconciler.client.trust import PinningTransport, is_certificate_error
from reconciler.model.errors import ReconcilerError
from reconciler.model.people import Forbidden
from reconciler.wire.addresses import is_loopback
from reconciler.wire.api import Failure
from reconciler.wire.outage import Outage
from reconciler.wire.tokens import Token
from reconciler.wire.versions import decode

T = TypeVar("T")

_TIMEOUT = httpx.Timeout(60, connect=10)
_CHECK_THE_ADDRESS = "Check that the address is that of `reconciler serve`."


class Unavailable(Outage):
    """The server can't be reached or is busy. The request may or may not have had its effect."""


class Refused(ReconcilerError):
    """The server rejected the request."""

    def __init__(self, status: int, failure: Failure) -> None:
        super().__init__(failure.error, failure.hint)
        self.status = status
        self.diagnostics = failure.diagnostics


class Denied(Refused, Forbidden):
    """The server knows the token, which may not do this."""


def connect(url: str, token: str | None) -> httpx.Client:
    """Sends nothing yet. No proxy or .netrc from the environment is used, and no redirect is followed."""
    address = check_url(url)
    if not token:
        raise ReconcilerError(
            f"the server at {address} needs a token",
            f"Run `reconciler login {url.strip()}`, or set RECONCILER_TOKEN."
            " An administrator makes one with `reconciler token create`.",
        )
    parsed = Token.parse(token)
    return httpx.Client(
        base_url=address,
        headers={"Authorization": f"Bearer {parsed.text}"},
        transport=PinningTransport(parsed.pin),
        timeout=_TIMEOUT,
        trust_env=False,
    )


def check_url(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url.strip())
        address.host.encode("idna")
    except (httpx.InvalidURL, UnicodeError):
        address = httpx.URL()
    is_plain = not (address.userinfo or address.query or address.fragment or "%" in address.host)
    if not (
        address.scheme in ("http", "https") and address.host and is_plain and (address.port or 1) < 65536
    ):
        raise ReconcilerError(
            "the server's address isn't one that can be used", "Write it like https://head.example.org:8640."
        )
    if address.scheme == "http" and not is_loopback(address.host):
        raise ReconcilerError(
            f"plain HTTP to {address.host} would show the token to the network",
            f"Use {address.copy_with(scheme='https')}: a server speaks TLS wherever it isn't on loopback.",
        )
    return address


def call(client: httpx.Client, method: str, path: str, **options: Any) -> httpx.Response:
    """A successful answer. The options are those of `httpx.Client.request`; `message` is a body to encode."""
    with stream(client, method, path, **options) as response:
        response.read()
        return response


@contextmanager
def stream(
    client: httpx.Client, method: str, path: str, message: msgspec.Struct | None = None, **options: Any
) -> Iterator[httpx.Response]:
    """As `call`, for an answer that is read as it comes."""
    if message is not None:
        options |= {"content": msgspec.json.encode(message), "headers": {"Content-Type": "application/json"}}
    try:
        with client.stream(method, path, **options) as response:
            if not response.is_success:
                raise refusal(
                    _base_url(client), response.status_code, response.reason_phrase, response.read()
                )
            yield response
    except httpx.RequestError as error:
        raise unreachable(_base_url(client), error) from error


def decoded(response: httpx.Response, kind: type[T], known: int) -> T:
    try:
        return decode(response.content, kind, known, "the server's answer")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ReconcilerError(f"can't read the server's answer: {error}", _CHECK_THE_ADDRESS) from None


def refusal(url: str, status: int, reason: str, body: bytes) -> ReconcilerError:
    try:
        failure = msgspec.json.decode(body, type=Failure)
    except (msgspec.DecodeError, UnicodeDecodeError):
        hint = (
            "Redirects aren't followed: give the final address."
            if 300 <= status < 400
            else _CHECK_THE_ADDRESS
        )
        failure = Failure(f"{url} answered {status} {reason}", hint)
    if status >= 500 or status in (408, 429):
        return Unavailable(failure.error, failure.hint)
    return (Denied if status == 403 else Refused)(status, failure)


def unreachable(url: str, error: Exception) -> ReconcilerError:
    if is_certificate_error(error):
        return ReconcilerError(
            f"the certificate of {url} is neither the one that the token pins, "
            "nor one that this system trusts for that name",
            "The token wasn't sent. Use one made by this server, or name your own authority in SSL_CERT_FILE.",
        )
    cause = (
        "it didn't answer in time"
        if isinstance(error, httpx.TimeoutException | TimeoutError)
        else str(error).rstrip(".")
    )
    return Unavailable(
        f"can't reach {url}: {cause or 'the connection broke'}",
        "Check that `reconciler serve` is running, and that the address is the one it printed, http or https.",
    )


def _base_url(client: httpx.Client) -> str:
    return str(client.base_url).rstrip("/")
