"""The machine that `library.c` shows through NVML. These structs mirror its own, and lie in a file that both map."""

from ctypes import Structure, c_char, c_int, c_uint

import pynvml

SWITCH, DOWN = -1, -2  # in place of a peer's index, at the end of an NVLink


def _numbers(names):
    return [(name, c_uint) for name in names.split()]


class Pids(Structure):
    """With each one's memory (0: the driver doesn't say) and its utilisation."""

    _fields_ = [("count", c_uint), ("pids", c_uint * 8), ("mibs", c_uint * 8), ("percents", c_uint * 8)]

    def use(self, *rows):
        """Each row is a process id, MiB and a percentage."""
        for at, row in enumerate(rows):
            self.pids[at], self.mibs[at], self.percents[at] = row
        self.count = len(rows)

    def set(self, *pids):
        self.pids[: len(pids)], self.count = pids, len(pids)


class Profile(Structure):
    """`compute` and `memory` are slices. `starts` has a bit for each memory slice that it may begin at."""

    _fields_ = [("name", c_char * 32), *_numbers("id compute memory starts most")]


_DEVICE = [*_numbers("is_instance index"), ("processes", Pids), ("mps_processes", Pids)]


class Instance(Structure):
    """A GPU instance, if its `id` isn't 0. With `compute` slices in a compute instance, it is a MIG device too."""

    _fields_ = [*_DEVICE, *_numbers("id profile compute")]

    @property
    def uuid(self):
        return f"MIG-{self.id}"


class Gpu(Structure):
    _fields_ = [
        *_DEVICE,
        ("uuid_bytes", c_char * 48),
        ("name", c_char * 64),
        ("mib", c_uint),  # 0: it has no memory of its own
        *_numbers("bus minor pcie_switch lost compute_mode has_xid_events remap_pending remap_failed"),
        ("recovery_action", c_int),  # -1: the driver doesn't say
        *_numbers("mig mig_pending can_reset link_count"),
        ("links", c_int * 18),
        *_numbers("used_mib milliwatts degrees"),  # with 0 for one of the last two, it has no such sensor
        *_numbers("is_old_driver hides_process_use period_count"),
        ("periods", c_uint * 64),  # the utilisation in each sample period, as a ring
        ("xid_count", c_uint),
        ("xids", c_uint * 256),
        ("profiles", Profile * 32),  # by NVML_GPU_INSTANCE_PROFILE_*
        ("slices", Instance * 8),  # by the memory slice that each begins at
    ]

    @property
    def uuid(self):
        return self.uuid_bytes.decode()

    def link(self, *peers):
        self.links[: len(peers)], self.link_count = peers, len(peers)

    def work(self, *percents):
        """So many sample periods pass."""
        for percent in percents:
            self.periods[self.period_count % len(self.periods)] = percent
            self.period_count += 1

    def raise_xid(self, xid):
        self.xids[self.xid_count % len(self.xids)] = xid
        self.xid_count += 1

    def instances(self):
        return [each for each in self.slices if each.id]

    def profile_of(self, instance):
        return self.profiles[instance.profile].name.decode()

    def layout(self):
        found = ((start, each) for start, each in enumerate(self.slices) if each.id)
        return sorted((self.profile_of(each), start, each.compute) for start, each in found)

    def leave_mig(self):
        """As a reboot does, from Hopper on."""
        self.mig = self.mig_pending = 0
        for each in self.slices:
            each.id = 0

    def state(self):
        return self.compute_mode, self.mig, self.mig_pending, self.layout()


class Machine(Structure):
    _fields_ = [
        ("driver", c_char * 16),
        *_numbers("cuda init_error root"),
        ("profiles_need_mig", c_uint),  # the driver lists a card's profiles only while MIG is on
        *_numbers("opened event_sets last_id count"),
        ("bays", Gpu * 8),
    ]

    @property
    def gpus(self):
        return self.bays[: self.count]

    def fit(self, gpus):
        """Replaces its GPUs. As on real machines, device minors are not in PCI order."""
        for index, gpu in enumerate(gpus):
            self.bays[index] = gpu
            bay = self.bays[index]
            bay.index, bay.bus, bay.minor = index, 0x18 + 0x12 * index, len(gpus) - 1 - index
            bay.uuid_bytes = f"GPU-{index}".encode()
            for instance in bay.slices:
                instance.index = index
        self.count = len(gpus)

    def break_driver(self, error):
        """Opening NVML gives NVML_ERROR_<error>; with an empty one it works again."""
        self.init_error = getattr(pynvml, f"NVML_ERROR_{error}") if error else 0
