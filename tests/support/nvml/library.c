// A libnvidia-ml.so.1 for tests. It is compiled against NVIDIA's nvml.h, so every name, argument and struct is
// NVIDIA's, and it has the habits that the header describes. Its machine is the file that $NVML_MACHINE names,
// mapped into memory, so that a test and the processes that it starts see and change the same GPUs.
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <fcntl.h>
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// These mirror state.py, which says what each field means.
enum { GPUS = 8, SLICES = 8, PROFILES = 32, LINKS = 18, PIDS = 8, XIDS = 256, PERIODS = 64, SWITCH = -1, DOWN = -2 };
typedef struct { unsigned count, pids[PIDS], mibs[PIDS], percents[PIDS]; } Pids;
typedef struct { char name[32]; unsigned id, compute, memory, starts, most; } Profile;
typedef struct { unsigned is_instance, gpu; Pids processes, mps_processes; } Device;
typedef struct { Device device; unsigned id, profile, compute; } Instance;
typedef struct {
    Device device;
    char uuid[48], name[64];
    unsigned mib, bus, minor, pcie_switch, lost, compute_mode, has_xid_events, remap_pending, remap_failed;
    int recovery_action;
    unsigned mig, mig_pending, can_reset, link_count;
    int links[LINKS];
    unsigned used_mib, milliwatts, degrees, is_old_driver, hides_process_use, period_count, periods[PERIODS];
    unsigned xid_count, xids[XIDS];
    Profile profiles[PROFILES];
    Instance instances[SLICES];
} Gpu;
typedef struct {
    char driver[16];
    unsigned cuda, init_error, root, profiles_need_mig, opened, event_sets, last_id, count;
    Gpu gpus[GPUS];
} Machine;
struct nvmlEventSet_st { Gpu *gpu; unsigned heard; };

static Machine *machine;
static unsigned opened;

#define FAIL_IF(condition, error) do { if (condition) return NVML_ERROR_##error; } while (0)
#define OPEN FAIL_IF(!opened, UNINITIALIZED)
#define ROOT FAIL_IF(!machine->root, NO_PERMISSION)
#define GPU(handle) OPEN; Gpu *gpu = &machine->gpus[((Device *)(handle))->gpu]; FAIL_IF(gpu->lost, GPU_IS_LOST)
#define INSTANCE(handle) GPU(handle); Instance *instance = (Instance *)(handle); FAIL_IF(!instance->id, INVALID_ARGUMENT)
#define EACH(instance) for (Instance *instance = gpu->instances; instance < gpu->instances + SLICES; instance++)
#define MIB(count) ((unsigned long long)(count) << 20)
#define RESERVED_MIB 500
#define GIVE(out, value) return *(out) = (value), NVML_SUCCESS
#define TEXT(out, size, ...) return snprintf(out, size, __VA_ARGS__) < (int)(size) ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    static char mapped[4096];
    const char *path = getenv("NVML_MACHINE");
    FAIL_IF(!path, DRIVER_NOT_LOADED);
    if (strcmp(path, mapped)) {
        struct stat info;
        int file = open(path, O_RDWR);
        if (file < 0 || fstat(file, &info) || info.st_size != sizeof(Machine)) abort();
        machine = mmap(NULL, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
        snprintf(mapped, sizeof mapped, "%s", path);
        opened = 0;
    }
    if (machine->init_error) return machine->init_error;
    opened++, machine->opened++;
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlShutdown(void) { OPEN; opened--, machine->opened--; return NVML_SUCCESS; }
const char *nvmlErrorString(nvmlReturn_t result) { return "Unknown Error"; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size) { OPEN; TEXT(out, size, "%s", machine->driver); }
nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *out) { OPEN; GIVE(out, machine->cuda); }

// Inventory

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *out) { OPEN; GIVE(out, machine->count); }
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    OPEN;
    FAIL_IF(index >= machine->count, INVALID_ARGUMENT);
    GPU(&machine->gpus[index]);
    GIVE(out, (nvmlDevice_t)gpu);
}
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *out) {
    OPEN;
    for (unsigned index = 0; index < machine->count; index++)
        if (!strcmp(machine->gpus[index].uuid, uuid)) return nvmlDeviceGetHandleByIndex_v2(index, out);
    return NVML_ERROR_NOT_FOUND;
}
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *out, unsigned size) {
    GPU(device);
    if (((Device *)device)->is_instance) TEXT(out, size, "MIG-%u", ((Instance *)device)->id);
    TEXT(out, size, "%s", gpu->uuid);
}
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *out, unsigned size) { GPU(device); TEXT(out, size, "%s", gpu->name); }
nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *out) { GPU(device); GIVE(out, gpu->minor); }
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *out) {
    GPU(device);
    FAIL_IF(!gpu->mib, NOT_SUPPORTED);
    if (gpu->mig) ROOT;
    GIVE(out, ((nvmlMemory_t){.total = MIB(gpu->mib), .used = MIB(gpu->used_mib + RESERVED_MIB)}));
}
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *out) {
    GPU(device);
    FAIL_IF(gpu->is_old_driver, FUNCTION_NOT_FOUND);
    FAIL_IF(out->version != nvmlMemory_v2, ARGUMENT_VERSION_MISMATCH);
    FAIL_IF(!gpu->mib, NOT_SUPPORTED);
    if (gpu->mig) ROOT;
    out->total = MIB(gpu->mib), out->reserved = MIB(RESERVED_MIB);
    GIVE(&out->used, MIB(gpu->used_mib));
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *out) {
    GPU(device);
    *out = (nvmlPciInfo_t){.bus = gpu->bus};
    TEXT(out->busId, sizeof out->busId, NVML_DEVICE_PCI_BUS_ID_FMT, NVML_DEVICE_PCI_BUS_ID_FMT_ARGS(out));
}
nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *out) { GPU(device); GIVE(out, gpu->compute_mode); }
nvmlReturn_t nvmlDeviceSetComputeMode(nvmlDevice_t device, nvmlComputeMode_t mode) { GPU(device); ROOT; GIVE(&gpu->compute_mode, mode); }

// Links

#define LINK GPU(device); FAIL_IF(!gpu->link_count, NOT_SUPPORTED); FAIL_IF(link >= gpu->link_count, INVALID_ARGUMENT)
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *out) { LINK; GIVE(out, gpu->links[link] != DOWN); }
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, nvmlIntNvLinkDeviceType_t *out) {
    LINK;
    GIVE(out, gpu->links[link] == SWITCH ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU);
}
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *out) {
    LINK;
    FAIL_IF(gpu->links[link] < 0, NOT_SUPPORTED);
    GIVE(out, (nvmlPciInfo_t){.bus = machine->gpus[gpu->links[link]].bus});
}
nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t one, nvmlDevice_t other, nvmlGpuTopologyLevel_t *out) {
    GPU(one);
    GIVE(out, gpu->pcie_switch && gpu->pcie_switch == ((Gpu *)other)->pcie_switch ? NVML_TOPOLOGY_SINGLE : NVML_TOPOLOGY_SYSTEM);
}

// Processes

static nvmlReturn_t running(nvmlDevice_t handle, int mps, unsigned *count, nvmlProcessInfo_t *out) {
    GPU(handle);
    Device *device = (Device *)handle, *owners[1 + SLICES] = {device};
    unsigned room = *count, owner_count = 1;
    if (gpu->mig && !device->is_instance) {
        ROOT;
        EACH(instance) if (instance->id) owners[owner_count++] = &instance->device;
    }
    *count = 0;
    for (unsigned owner = 0; owner < owner_count; owner++) {
        Pids *found = mps ? &owners[owner]->mps_processes : &owners[owner]->processes;
        for (unsigned at = 0; at < found->count; at++, ++*count)
            if (*count < room) out[*count] = (nvmlProcessInfo_t){.pid = found->pids[at], .usedGpuMemory = found->mibs[at] ? MIB(found->mibs[at]) : NVML_VALUE_NOT_AVAILABLE};
    }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) { return running(device, 0, count, out); }
nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) { return running(device, 1, count, out); }

// Use. A sample period's number, counted from 1, is its time stamp.

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *out) {
    GPU(device);
    FAIL_IF(gpu->mig, NOT_SUPPORTED);
    GIVE(out, (nvmlUtilization_t){.gpu = gpu->periods[(gpu->period_count - 1) % PERIODS]});
}
nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t device, nvmlSamplingType_t type, unsigned long long seen, nvmlValueType_t *kind, unsigned *count, nvmlSample_t *out) {
    GPU(device);
    FAIL_IF(gpu->mig || type != NVML_GPU_UTILIZATION_SAMPLES, NOT_SUPPORTED);
    FAIL_IF(seen >= gpu->period_count, NOT_FOUND);
    *kind = NVML_VALUE_TYPE_UNSIGNED_INT;
    if (!out) GIVE(count, PERIODS);
    if (gpu->period_count - seen > *count) seen = gpu->period_count - *count;
    for (*count = 0; seen < gpu->period_count; seen++)
        out[(*count)++] = (nvmlSample_t){.timeStamp = seen + 1, .sampleValue.uiVal = gpu->periods[seen % PERIODS]};
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *out, unsigned *count, unsigned long long seen) {
    GPU(device);
    FAIL_IF(gpu->mig || gpu->hides_process_use, NOT_SUPPORTED);
    if (!out) return *count = PIDS, NVML_ERROR_INSUFFICIENT_SIZE;
    Pids *found = &gpu->device.processes;
    *count = 0;
    for (unsigned at = 0; at < found->count && seen < gpu->period_count; at++)
        if (found->percents[at])
            out[(*count)++] = (nvmlProcessUtilizationSample_t){.pid = found->pids[at], .timeStamp = gpu->period_count, .smUtil = found->percents[at]};
    return *count ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *out) { GPU(device); FAIL_IF(!gpu->milliwatts, NOT_SUPPORTED); GIVE(out, gpu->milliwatts); }
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *out) {
    GPU(device);
    FAIL_IF(!gpu->degrees || sensor != NVML_TEMPERATURE_GPU, NOT_SUPPORTED);
    GIVE(out, gpu->degrees);
}
nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *out) {
    GPU(device);
    FAIL_IF(gpu->is_old_driver, FUNCTION_NOT_FOUND);
    FAIL_IF(out->version != nvmlTemperature_v1, ARGUMENT_VERSION_MISMATCH);
    return nvmlDeviceGetTemperature(device, out->sensorType, (unsigned *)&out->temperature);
}

// Health

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *correctable, unsigned *uncorrectable, unsigned *pending, unsigned *failed) {
    GPU(device);
    FAIL_IF(gpu->mig || !gpu->profiles[0].compute, NOT_SUPPORTED);  // the data-centre cards here are those with MIG
    *correctable = 0, *uncorrectable = *pending = gpu->remap_pending;
    GIVE(failed, gpu->remap_failed);
}
nvmlReturn_t nvmlDeviceGetRetiredPagesPendingStatus(nvmlDevice_t device, nvmlEnableState_t *out) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
    GPU(device);
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        int known = field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION && gpu->recovery_action >= 0;
        field->nvmlReturn = known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->value.uiVal = gpu->recovery_action;
    }
    return NVML_SUCCESS;
}
static unsigned long long event_types(Gpu *gpu) { return nvmlEventTypeClock | (gpu->has_xid_events ? nvmlEventTypeXidCriticalError : 0); }
nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *out) { GPU(device); GIVE(out, event_types(gpu)); }
nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *out) { OPEN; machine->event_sets++; GIVE(out, calloc(1, sizeof **out)); }
nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { OPEN; machine->event_sets--; free(set); return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    GPU(device);
    FAIL_IF(types & ~event_types(gpu), NOT_SUPPORTED);
    if (types & nvmlEventTypeXidCriticalError) set->gpu = gpu, set->heard = gpu->xid_count;  // it hears none from before
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned milliseconds) {
    OPEN;
    FAIL_IF(!set->gpu || set->heard == set->gpu->xid_count, TIMEOUT);
    *out = (nvmlEventData_t){.device = (nvmlDevice_t)set->gpu, .eventType = nvmlEventTypeXidCriticalError};
    GIVE(&out->eventData, set->gpu->xids[set->heard++ % XIDS]);
}

// MIG

#define HAS_MIG FAIL_IF(!gpu->profiles[0].compute, NOT_SUPPORTED)
#define IN_MIG FAIL_IF(!gpu->mig, NOT_SUPPORTED)
#define PROFILE(id_) Profile *profile = gpu->profiles; \
    while (!profile->compute || profile->id != (id_)) FAIL_IF(++profile == gpu->profiles + PROFILES, NOT_SUPPORTED)

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    GPU(device); HAS_MIG;
    *current = gpu->mig;
    GIVE(pending, gpu->mig_pending);
}
nvmlReturn_t nvmlDeviceSetMigMode(nvmlDevice_t device, unsigned mode, nvmlReturn_t *activation) {
    GPU(device); HAS_MIG; ROOT;
    int busy = gpu->device.processes.count || !gpu->can_reset;
    EACH(instance) busy |= instance->id;
    gpu->mig_pending = mode;
    if (busy && gpu->mig != mode) GIVE(activation, NVML_ERROR_IN_USE);
    gpu->mig = mode;
    GIVE(activation, NVML_SUCCESS);
}
nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfoV(nvmlDevice_t device, unsigned index, nvmlGpuInstanceProfileInfo_v2_t *out) {
    GPU(device);
    FAIL_IF(out->version != nvmlGpuInstanceProfileInfo_v2, ARGUMENT_VERSION_MISMATCH);
    FAIL_IF(index >= NVML_GPU_INSTANCE_PROFILE_COUNT, INVALID_ARGUMENT);
    Profile *profile = &gpu->profiles[index];
    FAIL_IF(!profile->compute || (machine->profiles_need_mig && !gpu->mig), NOT_SUPPORTED);
    out->id = profile->id, out->sliceCount = profile->compute, out->instanceCount = profile->most;
    TEXT(out->name, sizeof out->name, "MIG %s", profile->name);
}
nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t device, unsigned id, nvmlGpuInstancePlacement_t *out, unsigned *count) {
    GPU(device); ROOT; PROFILE(id);
    *count = 0;
    for (unsigned start = 0; start < SLICES; start++)
        if (profile->starts >> start & 1) {
            if (out) out[*count] = (nvmlGpuInstancePlacement_t){.start = start, .size = profile->memory};
            ++*count;
        }
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t device, unsigned id, const nvmlGpuInstancePlacement_t *at, nvmlGpuInstance_t *out) {
    GPU(device); ROOT; IN_MIG; PROFILE(id);
    FAIL_IF(at->size != profile->memory || !(profile->starts >> at->start & 1), INVALID_ARGUMENT);
    unsigned alike = 0, index = profile - gpu->profiles;
    EACH(other) if (other->id) {
        unsigned start = other - gpu->instances;
        FAIL_IF(start < at->start + at->size && at->start < start + gpu->profiles[other->profile].memory, INSUFFICIENT_RESOURCES);
        alike += other->profile == index;
    }
    FAIL_IF(alike == profile->most, INSUFFICIENT_RESOURCES);
    gpu->instances[at->start] = (Instance){.device = {.is_instance = 1, .gpu = gpu->device.gpu}, .id = ++machine->last_id, .profile = index};
    GIVE(out, (nvmlGpuInstance_t)&gpu->instances[at->start]);
}
nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t device, unsigned id, nvmlGpuInstance_t *out, unsigned *count) {
    GPU(device); ROOT; IN_MIG;
    *count = 0;
    EACH(instance) if (instance->id && gpu->profiles[instance->profile].id == id) out[(*count)++] = (nvmlGpuInstance_t)instance;
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t handle, nvmlGpuInstanceInfo_t *out) {
    INSTANCE(handle);
    Profile *profile = &gpu->profiles[instance->profile];
    *out = (nvmlGpuInstanceInfo_t){.device = (nvmlDevice_t)gpu, .id = instance->id, .profileId = profile->id};
    GIVE(&out->placement, ((nvmlGpuInstancePlacement_t){.start = instance - gpu->instances, .size = profile->memory}));
}
nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t handle) { INSTANCE(handle); ROOT; FAIL_IF(instance->compute, IN_USE); GIVE(&instance->id, 0); }

static const unsigned COMPUTE_SLICES[NVML_COMPUTE_INSTANCE_PROFILE_COUNT] = {
    [NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE] = 1, [NVML_COMPUTE_INSTANCE_PROFILE_2_SLICE] = 2, [NVML_COMPUTE_INSTANCE_PROFILE_3_SLICE] = 3,
    [NVML_COMPUTE_INSTANCE_PROFILE_4_SLICE] = 4, [NVML_COMPUTE_INSTANCE_PROFILE_7_SLICE] = 7, [NVML_COMPUTE_INSTANCE_PROFILE_8_SLICE] = 8,
};
nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfoV(nvmlGpuInstance_t handle, unsigned index, unsigned engines, nvmlComputeInstanceProfileInfo_v2_t *out) {
    INSTANCE(handle);
    FAIL_IF(out->version != nvmlComputeInstanceProfileInfo_v2, ARGUMENT_VERSION_MISMATCH);
    FAIL_IF(index >= NVML_COMPUTE_INSTANCE_PROFILE_COUNT, INVALID_ARGUMENT);
    unsigned slices = COMPUTE_SLICES[index], whole = gpu->profiles[instance->profile].compute;
    FAIL_IF(!slices || slices > whole, NOT_SUPPORTED);
    out->id = index, out->sliceCount = slices;
    GIVE(&out->instanceCount, whole / slices);
}
nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t handle, unsigned id, nvmlComputeInstance_t *out) {
    INSTANCE(handle); ROOT;
    FAIL_IF(instance->compute, INSUFFICIENT_RESOURCES);
    instance->compute = COMPUTE_SLICES[id];
    GIVE(out, (nvmlComputeInstance_t)instance);
}
nvmlReturn_t nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t handle, unsigned id, nvmlComputeInstance_t *out, unsigned *count) {
    INSTANCE(handle); ROOT;
    if ((*count = instance->compute == COMPUTE_SLICES[id])) *out = (nvmlComputeInstance_t)instance;
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t handle) {
    INSTANCE(handle); ROOT;
    FAIL_IF(instance->device.processes.count, IN_USE);
    GIVE(&instance->compute, 0);
}
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *out) { GPU(device); GIVE(out, SLICES); }
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *out) {
    GPU(device);
    FAIL_IF(!gpu->instances[index].id || !gpu->instances[index].compute, NOT_FOUND);
    GIVE(out, (nvmlDevice_t)&gpu->instances[index]);
}
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *out) { INSTANCE(device); GIVE(out, instance->id); }
