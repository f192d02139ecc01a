"""A server's tokens and secrets over HTTP, with the methods of `store.access.Access`."""

from urllib.parse import quote

from reconciler.client.connection import call, connect, decoded
from reconciler.store.access import check_name
from reconciler.wire import access as wire
from reconciler.wire.access import SECRETS_PATH, TOKENS_PATH, VERSION


class RemoteAccess:
    """What `token` and `secret` call when they are given `--server`."""

    def __init__(self, url: str, token: str | None) -> None:
        self._client = connect(url, token)

    def create_token(self, role: wire.TokenRole, name: str = "", lifetime: float | None = None) -> str:
        response = call(
            self._client, "POST", TOKENS_PATH, message=wire.NewToken(VERSION, role, name, lifetime)
        )
        return decoded(response, wire.CreatedToken, VERSION).token

    def grants(self) -> list[wire.Grant]:
        return list(decoded(call(self._client, "GET", TOKENS_PATH), wire.Grants, VERSION).tokens)

    def revoke(self, which: str) -> wire.Grant:
        response = call(self._client, "DELETE", f"{TOKENS_PATH}/{quote(which, safe='')}")
        return decoded(response, wire.Grants, VERSION).tokens[0]

    def secrets(self) -> list[wire.SecretEntry]:
        return list(decoded(call(self._client, "GET", SECRETS_PATH), wire.Secrets, VERSION).secrets)

    def set_secret(self, project: str, name: str, value: str) -> None:
        call(self._client, "PUT", _secret_path(project, name), message=wire.NewSecret(VERSION, value))

    def delete_secret(self, project: str, name: str) -> None:
        call(self._client, "DELETE", _secret_path(project, name))


def _secret_path(project: str, name: str) -> str:
    check_name(project, "project")
    check_name(name, "secret")
    return f"{SECRETS_PATH}/{project}/{name}"
