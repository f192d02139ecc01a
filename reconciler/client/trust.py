"""Which server a token may be sent to: the one whose certificate it pins, or one that the system trusts.

Both are settled in the handshake of each connection, before a byte of the request is written.
"""

import hashlib
import ssl
from functools import cached_property

import httpx


class PinningTransport(httpx.BaseTransport):
    """Tries the pinned certificate and the system's authorities, starting with the one that worked last."""

    def __init__(self, pin: str) -> None:
        self._pinned = httpx.HTTPTransport(verify=pinned_context(pin))
        self._uses_pin = bool(pin)

    @cached_property
    def _public(self) -> httpx.HTTPTransport:
        return httpx.HTTPTransport(verify=ssl.create_default_context())

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        uses_pin = self._uses_pin
        try:
            return self._transport(uses_pin).handle_request(request)
        except httpx.ConnectError as error:
            if not is_certificate_error(error):
                raise
        response = self._transport(not uses_pin).handle_request(request)
        self._uses_pin = not uses_pin
        return response

    def close(self) -> None:
        self._pinned.close()
        if "_public" in vars(self):
            self._public.close()

    def _transport(self, uses_pin: bool) -> httpx.HTTPTransport:
        return self._pinned if uses_pin else self._public


def is_certificate_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def pinned_context(pin: str) -> ssl.SSLContext:
    """For blocking sockets and for asyncio. In the handshake the server proves that it has the certificate's key."""

    def check(certificate: bytes | None) -> None:
        if hashlib.sha256(certificate or b"").hexdigest() != pin:
            raise ssl.SSLCertVerificationError("it isn't the certificate that the token pins")

    class PinnedSocket(ssl.SSLSocket):
        def do_handshake(self, block: bool = False) -> None:
            super().do_handshake(block)
            check(self.getpeercert(binary_form=True))

    class PinnedObject(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            check(self.getpeercert(binary_form=True))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.sslsocket_class, context.sslobject_class = PinnedSocket, PinnedObject
    return context
