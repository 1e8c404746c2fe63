/* Stands in for HIP on a machine with one GPU. It is built against AMD's headers, and each field
 * has a value of its own, so one that is read from the wrong place shows. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <string.h>

hipError_t hipGetDeviceCount(int *count) { *count = 1; return 0; }
hipError_t hipDriverGetVersion(int *version) { *version = 70100000; return 0; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *out, int device) {
    *out = (hipDeviceProp_t){
        .name = "AMD Instinct MI300X", .gcnArchName = "gfx942:xnack-",
        .totalGlobalMem = 1ul << 37, .sharedMemPerBlock = 1, .regsPerBlock = 2, .warpSize = 3,
        .maxThreadsPerBlock = 4, .clockRate = 5, .major = 6, .minor = 7, .multiProcessorCount = 8,
        .integrated = 9, .pciBusID = 10, .pciDeviceID = 11, .pciDomainID = 12,
        .memoryClockRate = 13, .memoryBusWidth = 14, .l2CacheSize = 15,
        .maxThreadsPerMultiProcessor = 16, .sharedMemPerMultiprocessor = 17,
        .regsPerMultiprocessor = 18, .isMultiGpuBoard = 19, .cooperativeLaunch = 20,
        .sharedMemPerBlockOptin = 21,
    };
    memcpy(out->uuid.bytes, "abc0000000000001", 16);
    return 0;
}

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
    *function = strstr(name, "hipGetDeviceProperties") ? hipGetDeviceProperties : NULL;
    return 0;
}
