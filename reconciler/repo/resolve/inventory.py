"""Every document of a repo by kind and name, and the diagnostics found so far.

One mistake should give one error. So the inventory also keeps the text that could not be read: a name that is
missing but appears in that text is probably declared there, and is not reported again.

A document that doesn't belong in a project's `paths` is reported and not declared, so that it can't cause an error in
anybody else's file, such as a duplicate name.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.names import first_few
from reconciler.repo import limits
from reconciler.repo.documents.cluster import ClusterSpec, LabelSchemaSpec, ProjectSpec
from reconciler.repo.documents.entries import KINDS, Entry, FileEntries, JobEntry
from reconciler.repo.documents.nodes import GpuPolicySpec, NodePoolSpec, NodeSpec, SimulatedNodeSpec
from reconciler.repo.documents.reservation import ReservationSpec
from reconciler.repo.reading.source_file import FieldPath, Severity
from reconciler.repo.resolve.project_paths import trusted_paths
from reconciler.repo.suggest import SuggestionBudget, did_you_mean
from reconciler.repo.word_index import WordIndex

_KIND = r"""kind["']?\s*:\s*["']?(\w+)"""


class Inventory:
    """A repo's documents by kind and name. Resolvers and checks read it, and add their diagnostics to it."""

    def __init__(
        self, files: Sequence[FileEntries] = (), complete: bool = True, linked: Mapping[str, str] = {}
    ) -> None:
        """`complete` is false where a file could not be read at all, and so may declare anything."""
        self.problems: list[Diagnostic] = []
        # Jobs are here by id, and are added as they are resolved.
        self.by_kind: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
        self.clusters: dict[str, Entry[ClusterSpec]] = self.by_kind["Cluster"]
        self.schemas: dict[str, Entry[LabelSchemaSpec]] = self.by_kind["LabelSchema"]
        self.policies: dict[str, Entry[GpuPolicySpec]] = self.by_kind["GpuPolicy"]
        self.pools: dict[str, Entry[NodePoolSpec]] = self.by_kind["NodePool"]
        self.nodes: dict[str, Entry[NodeSpec]] = self.by_kind["Node"]
        self.projects: dict[str, Entry[ProjectSpec]] = self.by_kind["Project"]
        self.reservations: dict[str, Entry[ReservationSpec]] = self.by_kind["Reservation"]
        self.simulated: dict[str, Entry[SimulatedNodeSpec]] = self.by_kind["SimulatedNode"]
        self.jobs: dict[str, JobEntry] = self.by_kind["Job"]
        self.job_documents: list[JobEntry] = []
        self.machines: dict[str, Entry[SimulatedNodeSpec]] = {}  # by node, added as they are resolved
        self.misplaced_jobs: list[JobEntry] = []  # in another project's paths
        self.stray: list[
            tuple[str, str]
        ] = []  # the file and text of what is misplaced or unread in such paths
        projects = [entry for file in files for entry in file.entries if entry.kind == "Project"]
        self.paths = trusted_paths(projects, linked)
        self.suggestions = SuggestionBudget()
        self._complete = complete
        self._unread = WordIndex()
        self._unread_jobs = WordIndex()  # only `after` refers to a Job, so a broken one hides nothing else
        self._with_errors: set[Entry[Any]] = set()
        self._hints: dict[tuple[str, str], str] = {}  # for each missing name; empty: not reported
        for file in files:
            self._add_file(file)

    def _add_file(self, file: FileEntries) -> None:
        self.problems += file.problems
        for text in file.unread:
            is_a_job = set(re.findall(_KIND, text)) == {"Job"}
            (self._unread_jobs if is_a_job else self._unread).add(text)
        entries = self._keep_to_paths(file) if self.paths.owners(file.name) else file.entries
        for entry in entries:
            if isinstance(entry, JobEntry):
                self.job_documents.append(entry)
            elif not self.declare(entry, entry.name):
                self.mark_unread(entry)

    def _keep_to_paths(self, file: FileEntries) -> list[Entry[Any]]:
        """The entries that belong in a file in some project's paths. The others are reported."""
        allowed, kept = self.paths.allowed_projects(file.name), []
        self.stray += ((file.name, text) for text in file.unread)
        for entry in file.entries:
            is_job = isinstance(entry, JobEntry)
            if is_job and (entry.spec.project in allowed or "project" in entry.bad_fields):
                kept.append(entry)
            else:
                self._report_misplaced(entry, file.name, is_behind_link=not allowed)
            if not is_job or entry.spec.project not in allowed:
                self.stray.append((file.name, entry.document.text))
        return kept

    def _report_misplaced(self, entry: Entry[Any], file: str, *, is_behind_link: bool) -> None:
        owners = first_few([repr(each) for each in sorted(self.paths.owners(file))])
        rule = f"this file is in the paths of {owners}, which hold that project's Jobs and nothing else"
        if is_behind_link:
            rule = f"this file is a link from the paths of {owners} into another project's"
        if isinstance(entry, JobEntry):
            self.misplaced_jobs.append(entry)
            message = f"a job of {entry.spec.project!r} can't be declared here: {rule}"
            self.error(entry, ("project",), "outside-paths", message, "Move the job, or change its project.")
        else:
            self.mark_unread(entry)
            message = f"a {entry.kind} can't be declared here: {rule}"
            hint = "Move it to a file outside every Project's paths, or narrow those paths."
            self.problems.append(entry.document.error(("kind",), "outside-paths", message, hint))

    @property
    def all_job_documents(self) -> list[JobEntry]:
        return self.job_documents + self.misplaced_jobs

    @property
    def is_valid(self) -> bool:
        return self._complete and not any(each.severity == "error" for each in self.problems)

    @property
    def is_valid_apart_from_jobs(self) -> bool:
        entries = [entry for kind, each in self.by_kind.items() if kind != "Job" for entry in each.values()]
        return self._complete and not any(map(self.has_errors, entries)) and not self._unread

    def has_errors(self, entry: Entry[Any]) -> bool:
        return bool(entry.bad_fields) or entry in self._with_errors

    def declare(self, entry: Entry[Any], name: str) -> bool:
        first = self.by_kind[entry.kind].setdefault(name, entry)
        if first is not entry:
            self.duplicate(entry, f"the {entry.kind} {name!r}", first)
        return first is entry

    def duplicate(self, entry: Entry[Any], subject: str, first: Entry[Any]) -> None:
        message = f"{subject} is also declared at {first.document.file_and_line}"
        self.error(entry, None, "duplicate-name", message, "Rename or remove one of them.")

    def may_be_unread(self, *words: str) -> bool:
        """Whether some text that could not be read has all of these words."""
        return not self._complete or self._unread.mentions(*words)

    def job_may_be_unread(self, name: str) -> bool:
        return self.may_be_unread(name) or self._unread_jobs.mentions(name)

    def mark_unread(self, entry: Entry[Any]) -> None:
        self._unread.add(entry.document.text)

    def check_reference(
        self, entry: Entry[Any], field: str, kind: str, name: str, known: Mapping[str, object]
    ) -> bool:
        """Whether the name is known. If not, that is reported."""
        if name in known:
            return True
        self._with_errors.add(entry)
        if (kind, name) not in self._hints:
            hidden, fix = self.may_be_unread(name), f"Declare the {kind} first."
            self._hints[kind, name] = (
                "" if hidden else did_you_mean(name, self.suggestions.candidates(known), fix)
            )
        if hint := self._hints[kind, name]:
            self.error(entry, (field,), "dangling-reference", f"there is no {kind} named {name!r}", hint)
        return False

    def parents_first(self, entries: Mapping[str, Entry[Any]], field: str) -> dict[str, str]:
        """Each name with its parent's, every parent before its children. A bad link is reported and cut."""
        ordered: dict[str, str] = {}
        ancestors = {"": -1}
        for name in sorted(entries):
            chain: dict[str, str] = {}
            while name and name not in ordered:
                entry = entries[name]
                parent = getattr(entry.spec, field)
                chain[name] = parent
                if parent in chain:
                    circle = " → ".join([*list(chain)[list(chain).index(parent) :], parent])
                    message = f"{field} goes in a circle: {circle}"
                    self.error(entry, (field,), "cycle", message, "Remove one link.")
                    chain[name] = ""
                elif parent and not self.check_reference(entry, field, entry.kind, parent, entries):
                    chain[name] = ""
                name = chain[name]
            for child, parent in reversed(chain.items()):
                ancestors[child] = ancestors[parent] + 1
                ordered[child] = parent if ancestors[child] <= limits.ANCESTORS else ""
                if ancestors[child] == limits.ANCESTORS + 1:
                    message = f"{field} goes up more than the limit of {limits.ANCESTORS} levels"
                    self.error(entries[child], (field,), "limit", message, "Use fewer levels.")
        return ordered

    def error(self, entry: Entry[Any], path: FieldPath | None, code: str, message: str, hint: str) -> None:
        self.report("error", entry, path, code, message, hint)

    def warn(self, entry: Entry[Any], path: FieldPath | None, code: str, message: str, hint: str) -> None:
        self.report("warning", entry, path, code, message, hint)

    def report(
        self,
        severity: Severity,
        entry: Entry[Any],
        path: FieldPath | None,
        code: str,
        message: str,
        hint: str,
        at_key: bool = False,
    ) -> None:
        """The path is within the spec. None is the document's name."""
        if severity == "error":
            self._with_errors.add(entry)
        full = ("metadata", "name") if path is None else ("spec", *path)
        self.problems.append(entry.document.diagnostic(severity, full, code, message, hint, at_key))
