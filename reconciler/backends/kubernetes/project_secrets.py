"""A project's secrets, as the keys of one Secret. Our own roles can't list, watch or change it.

So that a server still notices a secret that has been set, `secret set` notes the time in a ConfigMap.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TypeVar

from reconciler.backends.kubernetes.api import ApiError, KubeApi, ignoring
from reconciler.backends.kubernetes.names import SECRET_TIMES, can_have_secrets, project_secret
from reconciler.backends.kubernetes.objects import ApiObject, ApiStruct, ConfigMap, Metadata, Secret, seconds
from reconciler.model.errors import ReconcilerError
from reconciler.model.prerequisites import secret_key
from reconciler.model.secret_mask import Fingerprint, fingerprints
from reconciler.store.access import check_name, check_secret
from reconciler.wire.access import SecretEntry

T = TypeVar("T", bound=ApiObject)


class _ManagedField(ApiStruct, frozen=True):
    time: datetime | None = None


class _SecretMetadata(Metadata, frozen=True):
    managed_fields: tuple[_ManagedField, ...] = ()


class _Secret(ApiObject, frozen=True):
    metadata: _SecretMetadata
    data: dict[str, str] = {}

    @property
    def updated_at(self) -> float:
        """Kubernetes keeps no time for each key."""
        moments = (self.metadata.creation_timestamp, *(each.time for each in self.metadata.managed_fields))
        return max(seconds(moment) or 0.0 for moment in moments)


def noted_times(api: KubeApi) -> dict[str, float]:
    """By `secret_key`, when `secret set` last stored each secret."""
    note = api.get(api.path("configmaps", SECRET_TIMES), ConfigMap)
    times = note.data if note else {}
    return {key: float(text) for key, text in times.items() if re.fullmatch("[0-9]{1,12}", text)}


class ProjectSecrets:
    def __init__(self, api: KubeApi) -> None:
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

    def secret(self, project: str, name: str) -> str | None:
        found = self._api.get(self._api.path("secrets", self._secret_of(project, name)), Secret)
        return found.data[name].decode(errors="replace") if found and name in found.data else None

    def fingerprints(self, project: str) -> set[Fingerprint]:
        """Of its present values; none for a caller who may not read them."""
        secret = None
        if can_have_secrets(project):
            with ignoring(403):
                secret = self._api.get(self._api.path("secrets", project_secret(project)), Secret)
        values = secret.data.values() if secret else ()
        return {each for value in values for each in fingerprints(value.decode(errors="replace"))}

    def set_secret(self, project: str, name: str, value: str) -> None:
        secret, data = self._secret_of(project, name), {name: value.encode(errors="surrogatepass")}
        check_secret(data[name])
        with self._explained():
            stored = self._merge("secrets", secret, _Secret, data)
        # By the cluster's clock, not this machine's. Kubernetes drops the fraction of a second, so round up.
        note = {secret_key(project, name): str(int(stored.updated_at) + 1)}
        with suppress(ApiError):  # the right to Secrets is enough to set one
            self._merge("configmaps", SECRET_TIMES, ApiObject, note)

    def _merge(self, resource: str, name: str, kind: type[T], data: Mapping[str, object]) -> T:
        """Adds keys to an object, which it creates if there is none."""
        with ignoring(404):
            return self._api.call("PATCH", self._api.path(resource, name), kind, {"data": data})
        return self._api.create(resource, kind, {"metadata": {"name": name}, "data": data})

    def delete_secret(self, project: str, name: str) -> None:
        path = self._api.path("secrets", self._secret_of(project, name))
        with self._explained():
            secret = self._api.get(path, _Secret)
            if secret is None or name not in secret.data:
                raise ReconcilerError(f"there is no secret {project}/{name}", "See `reconciler secret list`.")
            self._api.send("PATCH", path, {"data": {name: None}})
        with suppress(ApiError):
            note = self._api.path("configmaps", SECRET_TIMES)
            self._api.send("PATCH", note, {"data": {secret_key(project, name): None}})

    def _secret_of(self, project: str, name: str) -> str:
        check_name(project, "project")
        check_name(name, "secret")
        if not can_have_secrets(project):
            raise ReconcilerError(
                f"no Kubernetes Secret can be named after the project {project}",
                "Give the project a name of lower-case letters, digits and '-'.",
            )
        return project_secret(project)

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
