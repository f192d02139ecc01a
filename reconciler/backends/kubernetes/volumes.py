"""A replica's volumes, and the init containers that get them ready.

**The working folder** is a host path or a volume claim, so that it outlives the Pod. Either way it is `work` in an
*outer* folder, which the job doesn't see. The kubelet makes it for root, and only a process in the job's image can tell
which user that image runs as. So the first init container notes that user, and a later one, as root, gives the folder
to it.

**An upload** is unpacked between those two, and only once: a mark beside the folder says that it has been.

A job's own image may never write in an outer folder on the node. It could make `work` a link, which a runtime would
follow to any of the node's folders. On a claim, the kubelet sees to it that a sub-path stays inside.

**A mount's source** must not be made by the container runtime, which makes whatever is missing. No type of host path
accepts a folder, a file and a socket alike. So that later container looks for each source in the node's root. It
mounts no sub-path: a kubelet binds those on the node itself, and each bind of a folder that holds the kubelet's own
would double the node's mounts.

All use the job's image, since a cluster may be unable to pull any other. But the node's root is shown to the Cluster's
`hookImage` instead, where that is set. The hooks' image is also borrowed where the job's has no shell. Where the
cluster forbids host paths, the folder is an emptyDir, which needs no root.
"""

from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from reconciler.agent.disk import safe_name
from reconciler.agent.settings import OWN_FOLDER
from reconciler.backends.kubernetes import names
from reconciler.backends.kubernetes.annotations import PodAnnotation
from reconciler.backends.kubernetes.upload_volumes import RECIPE
from reconciler.model.jobs import Launch, Mount
from reconciler.wire.versions import Json

OWN_VOLUME = "own"
_SHM = "/dev/shm"
_SCRATCH = "/reconciler-prepare"
OUTER = f"{_SCRATCH}/outer"
_NOTE_USER = f"""
user=$(id -u) && group=$(id -g) || exit 127
echo "$user:$group" >{_SCRATCH}/user/id"""
# git works only in a folder of its user's, and an emptyDir is root's.
_MAKE_OWN = f"mkdir {OUTER}/work"
# Its arguments are the upload's digest and a umask.
# Giving the folder back to root has the next container hand all of it over.
_UNPACK = f"""
command -v gzip >/dev/null || exit 127
cd {_SCRATCH}/marks || exit
if command -v flock >/dev/null; then exec 9<.; flock 9; fi  # a gang's replicas on one node share the folder
[ ! -e "unpacked-$1" ] || exit 0
parts={_SCRATCH}/upload recipe=$PWD/recipe-$HOSTNAME
[ -e $parts/{RECIPE} ] || {{ echo "its uploaded folder is no longer stored; run it again" >&2; exit 1; }}
gzip -dc $parts/{RECIPE} >"$recipe" || exit
(set -e; cd ../own; umask "$2"; . "$recipe")
[ $? = 0 ] || exit 1
chown 0:0 ../own 2>/dev/null
rm "$recipe" && : >"unpacked-$1"
"""
# Its arguments are the sources. Only a sure absence counts: root may be refused a look into a network file system.
# Links are followed by hand, since an absolute one would lead into the container.
# The job's own image has written `user/id`. As a link, it could have an error quote any of the node's files.
_PREPARE = f"""
cd {_SCRATCH} && ls >/dev/null || exit 127
is_missing() {{
    rest=$1/ at= links=0
    while [ -n "$rest" ]; do
        part=${{rest%%/*}} rest=${{rest#*/}}
        if [ "$part" = .. ]; then
            at=${{at%/*}}
        elif [ -L "node$at/$part" ]; then
            target=$(readlink "node$at/$part") && [ $((links += 1)) -le 40 ] || return 1
            case $target in /*) at= ;; esac
            rest=$target/$rest
        elif [ "${{part:-.}}" != . ]; then
            at=$at/$part
        fi
    done
    case $(LC_ALL=C ls -d "node$at" 2>&1 >/dev/null) in *"No such file"*) return 0 ;; esac
    return 1
}}
for source; do
    if is_missing "$source"; then printf '%s\\n' "can't mount $source: {names.NO_SUCH_PATH}" >&2; exit 1; fi
done
if [ -d user ]; then
    [ ! -L user/id ] || {{ echo "its image didn't say which user it runs as" >&2; exit 1; }}
    read -r owner <user/id && current=$(stat -c %u:%g own) || exit
    if [ "$current" = "$owner" ] || chown -hR "$owner" own; then
        chmod 700 own || [ -d outer ]
    else  # a claim's file server may keep root from giving files away, and only this job has the claim
        [ -d outer ] && {{ chmod -R a+rwX own 2>/dev/null; exit 0; }}
    fi
elif [ -d own ]; then  # the user is unknown, so any may write, and none can get there but through the Pod
    chmod 700 outer; chmod 777 own
fi"""


def folder_on_the_node(namespace: str, job: str, store: str, job_serial: int) -> str:
    """The working folder is `work` in this one."""
    project, _, name = job.partition("/")
    return f"{names.job_folders(namespace)}/{safe_name(project)}/{safe_name(name)}.{store[:5]}.{job_serial}"


def is_free(path: str, launch: Launch) -> bool:
    return all(mount.target != path for mount in launch.mounts)


def repo_on_the_node(launch: Launch) -> list[Mount]:
    """What only the checkout mounts."""
    repo = launch.source.repo if launch.source else ""
    path = unquote(urlsplit(repo).path) if repo.startswith("file://") else repo
    return [Mount(path, path, read_only=True)] if path.startswith("/") and is_free(path, launch) else []


def sources_of(launch: Launch) -> tuple[str, ...]:
    """The paths that the node must have."""
    paths = (each.source for each in (*launch.mounts, *repo_on_the_node(launch)) if each.source)
    return tuple(sorted({"/" + path.strip("/") for path in paths} - {"/"}))


class PodVolumes:
    """Collects a Pod's volumes, in `all`, as its containers' mounts are asked for."""

    def __init__(self, launch: Launch, annotation: PodAnnotation, upload: Json | None = None) -> None:
        self._launch, self._annotation, self._upload = launch, annotation, upload
        self._has_own = is_free(OWN_FOLDER, launch)
        self.all: list[Json] = []

    def of_the_job(self, *, with_shm: bool) -> list[Json]:
        mounts = [self._own(OWN_FOLDER)] if self._has_own else []
        mounts += self._listed("mount", self._launch.mounts)
        if with_shm and is_free(_SHM, self._launch):  # the usual 64 MiB starves data loaders
            mounts.append(self._mount("shm", {"emptyDir": {"medium": "Memory"}}, _SHM))
        return mounts

    def of_the_repo(self) -> list[Json]:
        return self._listed("repo", repo_on_the_node(self._launch))

    def init_containers(self) -> list[Json]:
        """Without `env` and `resources`, and with a `command` that is not yet escaped for the kubelet."""
        about, containers = self._annotation, []
        mounts = []
        if about.sources:
            mounts.append(self._mount("node", _host_path("/"), f"{_SCRATCH}/node") | {"readOnly": True})
        if self._has_own and about.keeps_folder:
            mounts.append(self._own(f"{_SCRATCH}/own"))
            if not about.borrowed_image:
                mounts.append(note := self._mount("user", {"emptyDir": {}}, f"{_SCRATCH}/user"))
                containers.append(self._script(names.FIND_USER, _NOTE_USER, [note]))
            if about.borrowed_image or about.claim:
                mounts.append(self._outer())
        elif self._launch.source:
            containers.append(self._script(names.FIND_USER, _MAKE_OWN, [self._outer()]))
        if self._upload:
            containers.append(self._unpack(self._upload))
        if mounts:
            prepare = self._script(names.PREPARE, _PREPARE, mounts, about.sources)
            if about.sources and about.check_image:
                prepare["image"] = about.check_image
            containers.append(prepare | {"securityContext": {"runAsUser": 0}})
        return containers

    def _unpack(self, upload: Json) -> Json:
        about = self._annotation
        marks = (
            self._mount("marks", _own_path(f"{about.folder}/marks"), "") if about.folder else self._outer()
        )
        mounts = [
            self._own(f"{_SCRATCH}/own"),
            marks | {"mountPath": f"{_SCRATCH}/marks"},
            self._mount("upload", upload, f"{_SCRATCH}/upload"),
        ]
        umask = "000" if about.borrowed_image else "022"  # the job's user is then unknown
        container = self._script(names.UNPACK, _UNPACK, mounts, (self._launch.upload, umask))
        return container | ({"securityContext": {"runAsUser": 0}} if about.keeps_folder else {})

    def _script(self, name: str, script: str, mounts: list[Json], arguments: Sequence[str] = ()) -> Json:
        return {
            "name": name,
            "image": self._annotation.borrowed_image or self._launch.image,
            "command": ("/bin/sh", "-c", script, name, *arguments),
            "workingDir": "/",
            "volumeMounts": mounts,
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }

    def _own(self, target: str) -> Json:
        """The mount of the working folder."""
        about = self._annotation
        if about.folder:
            return self._mount(OWN_VOLUME, _own_path(f"{about.folder}/work"), target)
        is_nested = about.claim or self._launch.source or self._launch.upload
        return self._outer() | {"mountPath": target} | ({"subPath": "work"} if is_nested else {})

    def _outer(self) -> Json:
        about = self._annotation
        return self._mount("outer" if about.folder else OWN_VOLUME, outer_volume(about), OUTER)

    def _listed(self, prefix: str, mounts: Sequence[Mount]) -> list[Json]:
        """The mounts of one claim share a volume: a kubelet never starts a Pod that has a claim twice."""
        found, claims = [], dict[str, str]()
        for at, mount in enumerate(mounts):
            name, volume = f"{prefix}-{at}", _host_path(mount.source)
            if mount.claim:
                name = claims.setdefault(mount.claim, name)
                read_only = all(each.read_only for each in mounts if each.claim == mount.claim)
                volume = {"persistentVolumeClaim": {"claimName": mount.claim, "readOnly": read_only}}
            found.append(self._mount(name, volume, mount.target) | {"readOnly": mount.read_only})
        return found

    def _mount(self, name: str, volume: Json, target: str) -> Json:
        if all(each["name"] != name for each in self.all):
            self.all.append({"name": name} | volume)
        return {"name": name, "mountPath": target}


def outer_volume(about: PodAnnotation) -> Json:
    if about.claim:
        return {"persistentVolumeClaim": {"claimName": about.claim}}
    return _own_path(about.folder) if about.folder else {"emptyDir": {}}


def _host_path(path: str) -> Json:
    return {"hostPath": {"path": path}}


def _own_path(path: str) -> Json:
    return {"hostPath": {"path": path, "type": "DirectoryOrCreate"}}
