"""Follows the event log on a thread of its own, and sends notifications, each on another thread.

Its place in the log is stored together with the outboxes, before anything is sent. So after a restart no notice is
lost, and only a message that was under way can come twice. With nothing stored, it begins at the log's end.

It never holds up the control loop, which it only asks for a copy of the records. What goes wrong is logged once, and
shown by `status`. Those messages name a secret, and never what it holds.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from reconciler.backends.notifier_state import StateSlot
from reconciler.backends.protocol import Backend
from reconciler.control.notifying import addresses
from reconciler.control.notifying.notices import TELLING_EVENTS, Addressed, NoticeMemory, NoticeWriter
from reconciler.control.notifying.outbox import Message, Outbox
from reconciler.control.troubles import Troubles
from reconciler.model.desired import DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.records import Records
from reconciler.wire.versions import JsonFormat

FORMAT = JsonFormat()

_POLL = 0.5
_CHECK_SECRETS_EVERY = 5.0
_SAVE_PLACE_EVERY = 60.0  # where nothing else has changed
_SLOW = 60.0  # a send that has taken so long is shown
_OLDEST_NEWS = 24 * 3600.0  # an older event happened while no server ran
_MOST_EVENTS = 200_000  # the newest
_log = logging.getLogger("reconciler")


class _State(msgspec.Struct, rename="camel"):
    version: int
    serial: int  # of the last event that was looked at
    memory: NoticeMemory = msgspec.field(default_factory=NoticeMemory)
    outboxes: dict[str, Outbox] = {}


class _Send(NamedTuple):
    began: float
    taken: Future[bool]


class NotifierSources(NamedTuple):
    """What the notifier reads. Each may be called from its thread."""

    backend: Callable[[], Backend]
    current: Callable[[], tuple[DesiredState, Records] | None]  # None until something is applied
    secret: Callable[[str, str], str | None]  # by project and name


class Notifier:
    """One thread calls `run`, and any may read `warnings`."""

    def __init__(
        self, sources: NotifierSources, slot: StateSlot, clock: Callable[[], float] = time.time
    ) -> None:
        self.warnings: tuple[str, ...] = ()
        self._sources, self._slot, self._clock = sources, slot, clock
        self._state: _State | None = None
        self._saved, self._saved_at = _State(0, 0), 0.0
        self._cluster = ""  # empty until the records have been read
        self._named: set[tuple[str, str]] = set()
        self._addresses: dict[
            tuple[str, str], tuple[str, ...] | str
        ] = {}  # by project and secret; or why not
        self._addresses_read_at = 0.0
        self._sends: dict[str, _Send] = {}  # by outbox
        self._failing: dict[str, Outbox] = {}  # those whose last try failed
        self._troubles = Troubles("the notifier")

    def open(self) -> None:
        """Before the control loop starts, so that a first server misses none of its own events."""
        self._troubles.attempt("read its state", self._load)
        self._troubles.attempt("store its state", self._save)

    def run(self, stopping: threading.Event) -> None:
        while not stopping.wait(_POLL):
            self.poll()
        self._troubles.attempt("store its state", self._save_ended_sends)

    def poll(self) -> None:
        if self._state is None:
            self._troubles.attempt("read its state", self._load)
        if state := self._state:
            self._troubles.attempt("read the events", lambda: self._read_events(state))
            self._troubles.attempt("send", lambda: self._send(state))
        warnings = tuple(self._warnings())
        for warning in set(warnings) - set(self.warnings):
            _log.warning(warning)
        self.warnings = warnings

    def _load(self) -> None:
        last = max((each.serial for each in self._sources.backend().events(limit=1)), default=0)
        try:
            state = FORMAT.decode(self._slot.read(), _State, "the notifier's state")
        except (msgspec.DecodeError, UnicodeDecodeError):  # there is none yet, or it is damaged
            state = _State(FORMAT.version, last)
        state.serial = min(state.serial, last)  # the cluster's state may have been made anew
        self._state = state

    def _save(self) -> None:
        if (state := self._state) is None or state == self._saved:
            return
        is_only_place = msgspec.structs.replace(state, serial=self._saved.serial) == self._saved
        if not is_only_place or abs(self._clock() - self._saved_at) > _SAVE_PLACE_EVERY:
            self._slot.write(encoded := msgspec.json.encode(state))
            self._saved, self._saved_at = msgspec.json.decode(encoded, type=_State), self._clock()

    def _read_events(self, state: _State) -> None:
        backend = self._sources.backend()
        log = backend.events(after=state.serial, limit=_MOST_EVENTS)
        if self._cluster and not any(isinstance(each.event, TELLING_EVENTS) for each in log):
            state.serial = log[-1].serial if log else state.serial
        elif current := self._sources.current():
            desired, records = current
            log += backend.events(after=log[-1].serial if log else state.serial)  # up to the records, or past
            oldest, serial = self._clock() - _OLDEST_NEWS, records.counters.serial
            writer = NoticeWriter(desired, records, state.memory)
            for each in writer.notices([each for each in log if each.serial <= serial and each.at > oldest]):
                self._enqueue(state, each)
            state.serial, self._cluster, self._named = serial, desired.cluster.name, writer.named_secrets()

    def _enqueue(self, state: _State, addressed: Addressed) -> None:
        """A secret that can't be used yet counts as one address, since it may be put right before the last try."""
        project, secret, notice = addressed
        found = self._addresses_of(project, secret)
        for place in range(1 if isinstance(found, str) else len(found)):
            outbox = state.outboxes.setdefault(f"{project}/{secret}/{place}", Outbox(project, secret, place))
            outbox.waiting.add(notice)

    def _addresses_of(self, project: str, secret: str) -> tuple[str, ...] | str:
        """Or why the secret can't be used."""
        if abs(self._clock() - self._addresses_read_at) >= _CHECK_SECRETS_EVERY:
            self._addresses, self._addresses_read_at = {}, self._clock()
        if (project, secret) not in self._addresses:
            try:
                value = self._sources.secret(project, secret)
            except ReconcilerError as error:
                return f"can't be read: {error.message}"
            try:
                found = "isn't set" if value is None else addresses.addresses_in(value)
            except ReconcilerError as error:
                found = error.message
            self._addresses[project, secret] = found
        return self._addresses[project, secret]

    def _save_ended_sends(self) -> None:
        for key, send in list(self._sends.items()):
            if self._state and send.taken.done():
                outbox = self._state.outboxes[key]
                del self._sends[key]
                if send.taken.result():
                    outbox.end(self._clock())
                    self._failing.pop(key, None)
                else:
                    self._failing[key] = outbox
        self._save()

    def _send(self, state: _State) -> None:
        self._troubles.attempt("store its state", self._save_ended_sends)
        now, due = self._clock(), {}
        for key, outbox in list(state.outboxes.items()):
            if key in self._sends or not self._cluster:
                continue
            if message := outbox.begin(now):
                due[key] = message
            elif outbox.is_empty and not outbox.is_resting(now):
                del state.outboxes[key]
        # A failure doesn't stop the sending: if the disk is full, the news matters all the more.
        self._troubles.attempt("store its state", self._save)
        for key, message in due.items():
            outbox = state.outboxes[key]
            found = self._addresses_of(outbox.project, outbox.secret)
            if isinstance(found, str):
                continue
            if outbox.place < len(found):
                self._sends[key] = _Send(now, _in_thread(found[outbox.place], self._cluster, message))
            else:  # the address has been taken out
                del state.outboxes[key]
                self._failing.pop(key, None)

    def _warnings(self) -> list[str]:
        outboxes, now = self._state.outboxes if self._state else {}, self._clock()
        in_use = self._named | {
            (each.project, each.secret) for each in outboxes.values() if not each.is_empty
        }
        self._failing = {
            key: each for key, each in self._failing.items() if (each.project, each.secret) in in_use
        }
        slow = {key: outboxes[key] for key, send in self._sends.items() if now - send.began > _SLOW}
        warnings = [
            f"notifications aren't sent: the secret {project}/{secret} {found}"
            for project, secret in sorted(in_use)
            if isinstance(found := self._addresses_of(project, secret), str)
        ]
        warnings += (
            f"address {each.place + 1} in the secret {each.project}/{each.secret} didn't take the last notification"
            for each in (self._failing | slow).values()
        )
        troubles = self._troubles.by_task.items() if in_use or not self._cluster else ()
        return [*warnings, *(f"the notifier can't {task}: {cause}" for task, cause in troubles)]


def _in_thread(address: str, cluster: str, message: Message) -> Future[bool]:
    """Not in a pool, which a few slow receivers would fill, and whose threads would keep the server from exiting."""
    taken: Future[bool] = Future()
    parts = address, message.title(cluster), message.body(), message.level
    threading.Thread(target=lambda: taken.set_result(addresses.send(*parts)), daemon=True).start()
    return taken
