"""The server's TLS. A generated certificate needs no authority, since every token carries its fingerprint."""

import hashlib
import os
import socket
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from reconciler.model.errors import ReconcilerError
from reconciler.wire.addresses import is_loopback

if TYPE_CHECKING:  # `token create` needs the fingerprint alone
    import uvicorn
    from starlette.types import ASGIApp

_CERT, _KEY = "cert.pem", "key.pem"


class ListenSettings(NamedTuple):
    """Whether the server speaks TLS, and with which certificate."""

    scheme: str
    cert: str | None = None
    key: str | None = None

    def http_server(self, app: "ASGIApp") -> "uvicorn.Server":
        import uvicorn

        from reconciler.server.stopping import answering_on_stop
        from reconciler.wire import relay

        config = uvicorn.Config(
            answering_on_stop(app),
            ssl_certfile=self.cert,
            ssl_keyfile=self.key,
            log_level="critical",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=1,
            timeout_keep_alive=30,
            ws="websockets-sansio",
            ws_max_size=relay.LARGEST_MESSAGE,
            ws_per_message_deflate=False,  # it would take the event loop's time from the heartbeats
            ws_ping_interval=relay.PING_SECONDS,
            ws_ping_timeout=None,
        )
        return uvicorn.Server(config)


def listen_settings(
    state_dir: Path, host: str, cert: Path | None = None, key: Path | None = None, force_tls: bool = False
) -> ListenSettings:
    if cert is None and key is None:
        if is_loopback(host) and not force_tls:
            return ListenSettings("http")
        cert, key = (_generated(state_dir) / name for name in (_CERT, _KEY))
    if cert is None or key is None:
        raise ReconcilerError(
            "a certificate and its key go together", "Give both, or neither to have one made."
        )
    with _errors_as(f"can't use the certificate {cert} with the key {key}"):
        # With no password given, OpenSSL would ask the terminal for that of an encrypted key.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    return ListenSettings("https", str(cert), str(key))


def fingerprint(state_dir: Path) -> str:
    """Of the generated certificate, which is made if there is none yet."""
    cert = _generated(state_dir) / _CERT
    with _errors_as(f"can't read the certificate {cert}"):
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(cert.read_text())).hexdigest()


def _generated(state_dir: Path) -> Path:
    """The folder appears whole, so of two processes that make one, both use the first."""
    folder = state_dir / "tls"
    with _errors_as(f"can't make a certificate in {folder}"):
        if folder.exists() and any(folder.iterdir()):
            return folder
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tls-", dir=state_dir) as drafts:
            draft = Path(drafts) / "tls"
            draft.mkdir(mode=0o700)
            for name, content in zip((_CERT, _KEY), _self_signed(), strict=True):
                with os.fdopen(os.open(draft / name, os.O_CREAT | os.O_WRONLY, 0o600), "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            try:
                draft.rename(folder)
            except OSError:
                if not (folder / _CERT).exists():
                    raise
    return folder


def _self_signed() -> tuple[bytes, bytes]:
    """Agents check the fingerprint alone. The names and dates are for a browser or curl that trusts the file."""
    from ipaddress import ip_address

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "reconciler")])
    hosts = [x509.DNSName(name) for name in {"localhost", socket.gethostname()} if name.isascii()]
    loopback = [x509.IPAddress(ip_address(address)) for address in ("127.0.0.1", "::1")]
    cert = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - timedelta(days=1))
        .not_valid_after(datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC))  # RFC 5280's "no expiry"
        .add_extension(x509.SubjectAlternativeName([*hosts, *loopback]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return cert.public_bytes(pem), key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@contextmanager
def _errors_as(what: str) -> Iterator[None]:
    try:
        yield
    except (ssl.SSLError, ValueError) as error:
        raise ReconcilerError(
            f"{what}: {error}", "Both must be PEM files that belong together, the key with no password."
        ) from error
    except OSError as error:
        raise ReconcilerError(
            f"{what}: {error.strerror or error}", "Check the path, its permissions and the free space."
        ) from error
