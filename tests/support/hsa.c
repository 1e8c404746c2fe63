/* A stand-in HSA runtime with one CPU and the two GPUs of vendors.amd(machine, 2). */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pid_t started_in;

int hsa_init(void) {
    char node[4096];
    if (started_in) return 0; /* As the real one, it repairs nothing in a forked child. */
    snprintf(node, sizeof node, "%s/dev/kfd", getenv("LAZYACCEL_ROOT"));
    if (open(node, O_RDWR | O_CLOEXEC) < 0) return 0x1008;
    started_in = getpid();
    return 0;
}

int hsa_shut_down(void) { return started_in = 0; }

int hsa_system_get_info(int attribute, uint16_t *value) { return started_in ? 0 : 0x100B; }

int hsa_status_string(int code, const char **text) {
    *text = "HSA_STATUS_ERROR_OUT_OF_RESOURCES: as a stand-in";
    return 0;
}

int hsa_iterate_agents(int (*visit)(uint64_t, void *), void *data) {
    /* A handle is a pointer, so it must not lose its upper half on the way. */
    for (uint64_t agent = 0; agent < 3; agent++) visit(agent << 40, data);
    return 0;
}

int hsa_agent_get_info(uint64_t agent, int attribute, void *value) {
    int gpu = (int)(agent >> 40) - 1;
    switch (attribute) {
    case 13: *(uint32_t *)value = 64; return 0;
    case 17: *(uint32_t *)value = gpu >= 0; return 0;
    case 0xA006: *(uint32_t *)value = (0x80 + gpu) << 8; return 0;
    case 0xA009: strcpy(value, "AMD Instinct MI210"); return 0;
    case 0xA00F: *(uint32_t *)value = 0; return 0;
    case 0xA011: sprintf(value, "GPU-abc%x000000000001", gpu); return 0;
    }
    return 0x1001;
}

int hsa_queue_create(uint64_t agent, uint32_t size, uint32_t type, void *callback, void *data,
                     uint32_t private_size, uint32_t group_size, void **queue) {
    if (!agent || size != 64 || group_size != UINT32_MAX || !queue) return 0x1001;
    return started_in == getpid() ? 0 : 0x1008;
}
