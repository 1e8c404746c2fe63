/* Stands in for the CUDA driver and for cudart on a machine with H100s, well enough for the real
 * torch, triton and cuda-python to start and describe them. It computes nothing.
 *
 * It is built against NVIDIA's headers, so each value reaches a framework under NVIDIA's own name
 * for it. As with the real driver, only cuInit and cudart's functions start it, the mask is read
 * once, and a child forked after the start is refused.
 *
 * STAND_IN_UUIDS          32 hexadecimal digits for each GPU
 * STAND_IN_CUDA_RESULT    what cuInit returns
 * STAND_IN_LOG            a file that gains a line at each start
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <driver_types.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char NAME[] = "NVIDIA H100 80GB HBM3";
static const size_t MEMORY = 81080ul << 20;
static pid_t started_in;
static int visible[8], count, failure, current;

static const char *setting(const char *name, const char *fallback) {
    return getenv(name) ? getenv(name) : fallback;
}
static int state(void) { return started_in != getpid() ? CUDA_ERROR_NOT_INITIALIZED : failure; }
int other(void) { return state() ? state() : CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuInit(unsigned flags) {
    if (started_in) return state();
    FILE *log = fopen(setting("STAND_IN_LOG", "/dev/null"), "a");
    fputs("cuInit\n", log);
    fclose(log);
    int total = strlen(setting("STAND_IN_UUIDS", "")) / 32;
    for (const char *at = setting("CUDA_VISIBLE_DEVICES", "01234567"); *at; at++)
        if (*at >= '0' && *at < '0' + total) visible[count++] = *at - '0';
    started_in = getpid();
    return failure = count ? atoi(setting("STAND_IN_CUDA_RESULT", "0")) : CUDA_ERROR_NO_DEVICE;
}

#define ATTRIBUTE(name) CU_DEVICE_ATTRIBUTE_##name
static int attribute(int which, int device) {
    switch (which) {
    case ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR): return 9;
    case ATTRIBUTE(MULTIPROCESSOR_COUNT): return 132;
    case ATTRIBUTE(WARP_SIZE): return 32;
    case ATTRIBUTE(MAX_THREADS_PER_BLOCK): return 1024;
    case ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR): return 2048;
    case ATTRIBUTE(MAX_REGISTERS_PER_BLOCK): return 65536;
    case ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR): return 65536;
    case ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK): return 49152;
    case ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN): return 232448;
    case ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR): return 233472;
    case ATTRIBUTE(CLOCK_RATE): return 1980000;
    case ATTRIBUTE(MEMORY_CLOCK_RATE): return 2619000;
    case ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH): return 5120;
    case ATTRIBUTE(L2_CACHE_SIZE): return 50 << 20;
    case ATTRIBUTE(PCI_BUS_ID): return 0x10 + visible[device];
    default: return 0;
    }
}

static void identify(CUuuid *out, int device) {
    const char *digits = getenv("STAND_IN_UUIDS") + 32 * visible[device];
    for (int at = 0; at < 16; at++) sscanf(digits + 2 * at, "%2hhx", out->bytes + at);
}

#define ANSWER(statement) { if (!state()) { statement; } return state(); }
CUresult cuDriverGetVersion(int *version) { *version = 13020; return 0; }
CUresult cuGetErrorName(CUresult code, const char **text) { *text = "STAND_IN_ERROR"; return 0; }
CUresult cuGetErrorString(CUresult code, const char **text) { return cuGetErrorName(code, text); }
CUresult cuDeviceGetCount(int *out) ANSWER(*out = count)
CUresult cuDeviceGet(CUdevice *out, int index) ANSWER(*out = index)
CUresult cuDeviceGetName(char *out, int size, CUdevice device) ANSWER(strcpy(out, NAME))
CUresult cuDeviceTotalMem(size_t *out, CUdevice device) ANSWER(*out = MEMORY)
CUresult cuDeviceGetUuid(CUuuid *out, CUdevice device) ANSWER(identify(out, device))
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice device)
    ANSWER(*out = attribute(which, device))
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) ANSWER(*active = 0)
CUresult cuCtxGetCurrent(CUcontext *out) ANSWER(*out = (CUcontext)1)
CUresult cuCtxGetDevice(CUdevice *out) ANSWER(*out = current)
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid *out, CUdevice device) { return cuDeviceGetUuid_v2(out, device); }

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char newer[128];
    Dl_info self;
    dladdr(NAME, &self);
    void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(library, name);
    if (!*function || *function == other) *function = dlsym(library, newer) ?: (void *)other;
    if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return 0;
}

/* cudart. These take its place when this library is in LD_PRELOAD. */
#define START(statement) { cuInit(0); ANSWER(statement) }
int cudaGetLastError(void) { return 0; }
int cudaDriverGetVersion(int *out) START(*out = 13020)
int cudaGetDeviceCount(int *out) START(*out = count)
int cudaGetDevice(int *out) START(*out = current)
int cudaSetDevice(int device) START(current = device)
int cudaDeviceGetAttribute(int *out, int which, int device) START(*out = attribute(which, device))
int cudaMemGetInfo(size_t *unused, size_t *total) START(*unused = *total = MEMORY)
int cudaStreamIsCapturing(void *stream, int *status) START(*status = 0)
int cudaStreamGetCaptureInfo(void *stream, int *status) START(*status = 0)
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) START(*least = 0; *greatest = -5)
int cudaHostAlloc(void **out, size_t size, unsigned flags) START(*out = malloc(size))
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *at)
    START(memset(out, 0, sizeof *out))
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, void *status)
    START(cuGetProcAddress(name, function, version, flags, status))

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    if (cuInit(0)) return state();
#define GET(name) attribute(ATTRIBUTE(name), device)
    *out = (struct cudaDeviceProp){
        .totalGlobalMem = MEMORY,
        .major = GET(COMPUTE_CAPABILITY_MAJOR),
        .multiProcessorCount = GET(MULTIPROCESSOR_COUNT),
        .warpSize = GET(WARP_SIZE),
        .maxThreadsPerBlock = GET(MAX_THREADS_PER_BLOCK),
        .maxThreadsPerMultiProcessor = GET(MAX_THREADS_PER_MULTIPROCESSOR),
        .regsPerBlock = GET(MAX_REGISTERS_PER_BLOCK),
        .regsPerMultiprocessor = GET(MAX_REGISTERS_PER_MULTIPROCESSOR),
        .sharedMemPerBlock = GET(MAX_SHARED_MEMORY_PER_BLOCK),
        .sharedMemPerBlockOptin = GET(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .sharedMemPerMultiprocessor = GET(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        .memoryBusWidth = GET(GLOBAL_MEMORY_BUS_WIDTH),
        .l2CacheSize = GET(L2_CACHE_SIZE),
        .pciBusID = GET(PCI_BUS_ID),
    };
    strcpy(out->name, NAME);
    return cuDeviceGetUuid_v2(&out->uuid, device);
}
