"""The addresses in a secret, and sending to one. This is the one adapter to Apprise.

Apprise can also write to the desktop, the system log and USB devices, and some of its options read local files.
So only the services listed here are allowed, without those options. No message here repeats any part of an address,
and Apprise's log and errors, which do, are dropped.
"""

import logging
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from reconciler.model.errors import ReconcilerError

SCHEMES = frozenset(
    (
        *("json", "jsons", "form", "forms", "xml", "xmls"),
        *("mailto", "mailtos", "mailgun", "sendgrid", "ses"),
        *(
            "slack",
            "discord",
            "workflow",
            "workflows",
            "gchat",
            "mmost",
            "mmosts",
            "rocket",
            "rockets",
            "zulip",
        ),
        *("matrix", "matrixs", "tgram", "wxteams", "feishu", "lark", "dingtalk", "wecombot"),
        *("ntfy", "ntfys", "gotify", "gotifys", "pover", "pagerduty", "opsgenie"),
    )
)
_NAMES_A_FILE = re.compile("template|attach|pgp.*|wkd")
_MOST_ADDRESSES = 10


@lru_cache(maxsize=256)
def addresses_in(secret: str) -> tuple[str, ...]:
    """They are separated by white space. The error's message follows the words "the secret NAME"."""
    addresses = tuple(each.rstrip(",") for each in secret.split())
    if not 0 < len(addresses) <= _MOST_ADDRESSES:
        raise ReconcilerError(f"must hold from 1 to {_MOST_ADDRESSES} addresses, one on each line")
    for address in addresses:
        _service(address)
    return addresses


def send(address: str, title: str, body: str, level: str) -> bool:
    """Whether the receiver took it. `level` is one of Apprise's: info, success, warning or failure."""
    apprise = _apprise()
    with suppress(Exception):
        sender = apprise.Apprise(_service(address))
        return bool(sender.notify(body, title, apprise.NotifyType(level), apprise.NotifyFormat.TEXT))
    return False


def _service(address: str) -> Any:
    apprise, parsed = _apprise(), None
    with suppress(Exception):
        parsed = apprise.plugins.url_to_dict(address)
    if parsed and parsed["schema"] not in SCHEMES:
        raise ReconcilerError(
            "names a service that isn't allowed; docs/researchers/notifications.md lists them"
        )
    if parsed and any(_NAMES_A_FILE.fullmatch(option.lower()) for option in parsed.get("qsd", ())):
        raise ReconcilerError("has an option that can read the server's files: template, attach or pgp")
    asset = apprise.AppriseAsset(
        app_id="reconciler",
        app_desc="reconciler",
        app_url="",
        image_url_mask="",
        image_url_logo="",
        async_mode=False,
        service_timeout=0,  # with one it sends from a shared pool, which slow receivers would fill
    )
    if (service := apprise.Apprise.instantiate(parsed, asset=asset) if parsed else None) is None:
        raise ReconcilerError("isn't an Apprise URL, such as jsons://example.org/hook for a webhook")
    return service


def _apprise() -> Any:
    log = logging.getLogger("apprise")
    log.propagate, log.disabled = False, True
    logging.getLogger("urllib3.connection").disabled = True  # it warns of a malformed answer, with the URL
    import apprise

    return apprise
