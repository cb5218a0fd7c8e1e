/* A stand-in for libnvidia-ml, over the files in $FAKE_NVML that tests/nvml.py writes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TIMEOUT = 10 };
typedef unsigned long long u64;
static char path[4096], text[96];

static const char *field(long gpu, const char *name) {
    snprintf(path, sizeof path, "%s/%ld.%s", getenv("FAKE_NVML"), gpu - 1, name);
    FILE *file = fopen(path, "r");
    if (!file) return NULL;
    if (!fgets(text, sizeof text, file)) text[0] = 0;
    fclose(file);
    return text;
}

int nvmlInitWithFlags(unsigned flags) { return field(1, "broken") ? atoi(text) : OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "made up"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strcpy(out, "580.82.09"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { for (*count = 0; field(*count + 1, "uuid");) ++*count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return OK; }
int nvmlDeviceGetUUID(long gpu, char *out, unsigned size) { strcpy(out, field(gpu, "uuid")); return OK; }
int nvmlDeviceGetName(long gpu, char *out, unsigned size) { strcpy(out, field(gpu, "name")); return OK; }
int nvmlEventSetCreate(long *set) { *set = 1; return OK; }
int nvmlEventSetFree(long set) { return OK; }
int nvmlDeviceRegisterEvents(long gpu, u64 types, long set) { return OK; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) {
    for (*gpu = 1; field(*gpu, "uuid"); ++*gpu)
        if (!strcmp(text, uuid)) return OK;
    return NOT_FOUND;
}

int nvmlDeviceGetCudaComputeCapability(long gpu, int *major, int *minor) {
    sscanf(field(gpu, "capability"), "%d.%d", major, minor);
    return OK;
}

int nvmlDeviceGetMemoryInfo(long gpu, u64 *memory) {
    if (field(gpu, "mig")) return NO_PERMISSION;
    if (!(memory[0] = atoll(field(gpu, "gib")) << 30)) return NOT_SUPPORTED;
    memory[2] = field(gpu, "used") ? atoll(text) << 30 : 0;
    memory[1] = memory[0] - memory[2];
    return OK;
}

int nvmlEventSetWait_v2(long set, u64 *event, unsigned milliseconds) {
    if (!field(1, "xid")) return TIMEOUT;
    event[2] = atoll(text);
    remove(path);
    return OK;
}
