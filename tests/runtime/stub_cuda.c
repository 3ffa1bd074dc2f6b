/* A stub libcuda.so.1 that only reports a GPU's properties. The real libraries initialise on it, and then fail. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 801, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

static int get_env_int(const char *name) { return atoi(getenv(name)); }
static int return_unsupported(void) { return NOT_SUPPORTED; }

int cuInit(unsigned flags) { return get_env_int("STUB_INIT"); }
int cuDriverGetVersion(int *version) { *version = get_env_int("STUB_DRIVER"); return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = 1; return SUCCESS; }
int cuDeviceGet(int *device, int index) { *device = index; return SUCCESS; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Stub GPU"); return SUCCESS; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)16 << 30; return SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)return_unsupported; return SUCCESS; }
int cuCtxSetCurrent(void *context) { return SUCCESS; }
int cuStreamCreate(void **stream, unsigned flags) { *stream = (void *)return_unsupported; return SUCCESS; }
int cuEventCreate(void **event, unsigned flags) { *event = (void *)return_unsupported; return SUCCESS; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = 0;
    if (attribute == CAPABILITY_MAJOR) *value = get_env_int("STUB_SM") / 10;
    if (attribute == CAPABILITY_MINOR) *value = get_env_int("STUB_SM") % 10;
    return SUCCESS;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    char v2_name[256];
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    snprintf(v2_name, sizeof v2_name, "%s_v2", name);
    *function = dlsym(self, v2_name);
    if (!*function) *function = dlsym(self, name);
    if (!*function) *function = (void *)return_unsupported;
    if (status) *status = SUCCESS;
    return SUCCESS;
}
