"""The API server's address and our credentials, from a kubeconfig or from the Pod's service account."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reconciler.backends.kubernetes.names import DEFAULT_NAMESPACE
from reconciler.model.errors import ReconcilerError

_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CONNECTIONS = 16
_HINT = "Check that `kubectl get nodes` works with the same KUBECONFIG and context."


class Credentials:
    def __init__(self, context: str | None = None, kubeconfig: str | None = None) -> None:
        self._context = context
        self._files = kubeconfig or os.environ.get("KUBECONFIG") or ""
        self._lock = threading.Lock()
        self.is_in_cluster = False  # they are those of the Pod that we run in
        self.renew()

    def renew(self) -> None:
        """Reads them afresh, which runs a credential plugin again."""
        try:
            from kubernetes.client import Configuration
            from kubernetes.client.rest import RESTClientObject
        except ImportError as error:
            raise ReconcilerError(
                "--kubernetes needs the Kubernetes client, which is not installed",
                "Install it with `pip install 'gpu-reconciler[kubernetes]'`.",
            ) from error
        settings: Any = Configuration()
        with self._lock, _explained():
            self.namespace = self._load(settings) or DEFAULT_NAMESPACE
            settings.connection_pool_maxsize = _CONNECTIONS
            self._settings, self.pool = settings, RESTClientObject(settings).pool_manager
        self.server: str = settings.host.rstrip("/")

    def _load(self, settings: Any) -> str:
        """Returns the namespace that comes with them, if any."""
        import kubernetes.config

        config: Any = kubernetes.config
        files = self._files or str(Path("~/.kube/config").expanduser())
        if not any(Path(each).expanduser().exists() for each in files.split(os.pathsep) if each):
            if self._files or self._context or "KUBERNETES_SERVICE_HOST" not in os.environ:
                raise ReconcilerError(f"there is no kubeconfig at {files}", "Set KUBECONFIG to its path.")
            config.load_incluster_config(settings)
            self.is_in_cluster = True
            return _ACCOUNT_NAMESPACE.read_text().strip()
        merged = config.kube_config.KubeConfigMerger(files).config
        if merged is None:
            raise ReconcilerError(f"the kubeconfig at {files} is empty", _HINT)
        loader = config.kube_config.KubeConfigLoader(merged, self._context, config_base_path=None)
        loader.load_and_set(settings)
        return str(loader.current_context["context"].get("namespace") or "")

    def headers(self) -> dict[str, str]:
        """A token that has expired is replaced."""
        with self._lock, _explained():
            return {each["key"]: each["value"] for each in self._settings.auth_settings().values()}

    def websocket_options(self) -> dict[str, Any]:
        """For `websockets.connect`: the same trust, identity and proxy as `pool` has."""
        import ssl

        from kubernetes.client.rest import should_bypass_proxies

        headers, settings = self.headers() | {"User-Agent": "gpu-reconciler"}, self._settings
        is_direct = not settings.proxy or should_bypass_proxies(
            settings.host, no_proxy=settings.no_proxy or ""
        )
        options = {
            "additional_headers": headers,
            "user_agent_header": None,
            "proxy": None if is_direct else settings.proxy,
        }
        if not self.server.startswith("https:"):
            return options
        context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many clusters' own authorities would fail it
        if not settings.verify_ssl:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file)
        name = {"server_hostname": settings.tls_server_name} if settings.tls_server_name else {}
        return options | {"ssl": context} | name


@contextmanager
def _explained() -> Iterator[None]:
    """The client only logs the failure of a credential plugin, and would go on as nobody."""
    complaints: list[str] = []

    def catch(record: logging.LogRecord) -> bool:
        complaints.append(record.getMessage())
        return False

    root, silence = logging.getLogger(), logging.NullHandler()
    root.addFilter(catch)
    root.addHandler(silence)  # or its first message would set up logging for the whole process
    try:
        yield
    except ReconcilerError:
        raise
    except Exception as error:  # a malformed kubeconfig raises errors of any kind
        raise ReconcilerError(f"can't use the kubeconfig: {error}", _HINT) from error
    finally:
        root.removeFilter(catch)
        root.removeHandler(silence)
    if complaints:
        raise ReconcilerError(f"the kubeconfig's credential plugin failed: {complaints[0]}", _HINT)
