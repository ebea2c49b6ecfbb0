/* A stand-in for NVIDIA's libnvidia-ml.so.1, with just what trialyard asks of it.
 *
 * STAND_IN_GPUS lists the devices, a letter each:
 *   g  an ordinary GPU     u  one whose utilization is unsupported, as under WSL
 *   x  one that is denied  m  one partitioned into two MIG instances
 * STAND_IN_INIT is the error code that initialisation returns.
 * Device i is "GPU-0000000i-…"; its SM load is 10 i + 20 and 10 i + 40 in turn.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { OK = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
typedef struct { int index, instance; } Device;
typedef struct { unsigned gpu, memory; } Utilization;

static Device devices[16][3];
int users, queries, queries_on_main_thread;

static const char *kinds(void) { return getenv("STAND_IN_GPUS") ?: ""; }

int nvmlInitWithFlags(unsigned flags) {
    int error = atoi(getenv("STAND_IN_INIT") ?: "0");
    users += !error;
    return error;
}

int nvmlShutdown(void) { return users ? (users--, OK) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = 12040, OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = strlen(kinds()), OK; }

static int handle(int index, int instance, Device **device) {
    devices[index][instance] = (Device){index, instance};
    *device = &devices[index][instance];
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    return kinds()[index] == 'x' ? NO_PERMISSION : handle(index, 0, device);
}

int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned length) {
    snprintf(uuid, length, "%s-%08d-aaaa-bbbb-cccc-%012d", device->instance ? "MIG" : "GPU",
             device->index, device->instance);
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, Device **device) {
    char uuid[96];
    for (unsigned index = 0; index < strlen(kinds()); index++) {
        nvmlDeviceGetUUID(&(Device){index, 0}, uuid, sizeof uuid);
        if (!strcmp(uuid, wanted)) return nvmlDeviceGetHandleByIndex_v2(index, device);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) {
    return kinds()[device->index] == 'm' ? (*count = 7, OK) : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned index, Device **instance) {
    return index < 2 ? handle(device->index, index + 1, instance) : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(Device *device, Utilization *rates) {
    queries_on_main_thread += syscall(SYS_gettid) == getpid();
    *rates = (Utilization){10 * device->index + 20 + 20 * (queries++ % 2), device->index + 5};
    if (!users) return UNINITIALIZED;
    return kinds()[device->index] == 'g' ? OK : NOT_SUPPORTED;
}
