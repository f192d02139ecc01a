"""A project's secrets, as the keys of one Secret. Only a kubelet needs to read it, so our own roles can't."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from reconciler.backends.kubernetes.api import Api, ApiError
from reconciler.backends.kubernetes.names import can_have_secrets, project_secret
from reconciler.backends.kubernetes.objects import Metadata, Object, Part, seconds
from reconciler.model.errors import ReconcilerError
from reconciler.store.access import check_name, check_secret
from reconciler.wire.access import SecretEntry


class _Write(Part, frozen=True):
    time: datetime | None = None


class _Written(Metadata, frozen=True):
    managed_fields: tuple[_Write, ...] = ()


class _Secret(Object, frozen=True):
    metadata: _Written
    data: dict[str, str] = {}

    @property
    def updated_at(self) -> float:
        """Kubernetes keeps no time for each key."""
        moments = (self.metadata.creation_timestamp, *(each.time for each in self.metadata.managed_fields))
        return max(seconds(moment) or 0.0 for moment in moments)


class ProjectSecrets:
    def __init__(self, api: Api) -> None:
        self._api = api

    def secrets(self) -> list[SecretEntry]:
        with self._explained():
            found, _ = self._api.list(self._api.path("secrets"), _Secret, {})
        prefix = project_secret("")
        return [
            SecretEntry(secret.name.removeprefix(prefix), name, secret.updated_at)
            for secret in found
            if secret.name.startswith(prefix)
            for name in sorted(secret.data)
        ]

    def set_secret(self, project: str, name: str, value: str) -> None:
        path, data = self._path(project, name), {name: value.encode(errors="surrogatepass")}
        check_secret(data[name])
        with self._explained():
            try:
                self._api.send("PATCH", path, {"data": data})
            except ApiError as error:
                if error.code != 404:
                    raise
                self._api.create(
                    "secrets", Object, {"metadata": {"name": project_secret(project)}, "data": data}
                )

    def delete_secret(self, project: str, name: str) -> None:
        path = self._path(project, name)
        with self._explained():
            secret = self._api.get(path, _Secret)
            if secret is None or name not in secret.data:
                raise ReconcilerError(f"there is no secret {project}/{name}", "See `reconciler secret list`.")
            self._api.send("PATCH", path, {"data": {name: None}})

    def _path(self, project: str, name: str) -> str:
        check_name(project, "project")
        check_name(name, "secret")
        if not can_have_secrets(project):
            raise ReconcilerError(
                f"no Kubernetes Secret can be named after the project {project}",
                "Give the project a name of lower-case letters, digits and '-'.",
            )
        return self._api.path("secrets", project_secret(project))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if error.code != 403:
                raise
            raise ReconcilerError(
                error.message,
                "The server's roles leave out projects' secrets. Use --kubernetes with your own kubeconfig,"
                f" as one who may manage Secrets in the namespace {self._api.namespace}.",
            ) from error
