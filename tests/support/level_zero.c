/* A stand-in for Intel's GPU driver, to go under the real Level Zero loader. It has an integrated
   GPU and a discrete one. Tables that are not defined here are linked to empty_table. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct properties {
    uint32_t stype;
    void *next;
    uint32_t type, vendor, model, flags, subdevice, clock;
    uint64_t largest_allocation;
    uint32_t limits[7];
    uint64_t timer_resolution;
    uint32_t timestamp_bits[2];
    uint8_t uuid[16];
    char name[256];
};
struct pci {
    uint32_t stype;
    void *next;
    uint32_t domain, bus, slot, function;
};

static pid_t started_in;
static char driver[64], integrated[64], discrete[64], context[64];

static int init(uint32_t flags) {
    char node[4096];
    snprintf(node, sizeof node, "%s/dev/dri/renderD128", getenv("LAZYACCEL_ROOT"));
    if (!started_in && open(node, O_RDWR | O_CLOEXEC) >= 0) started_in = getpid();
    return started_in ? 0 : 0x78000001;
}

static int get_drivers(uint32_t *count, void **handles) {
    *count = 1;
    if (handles) handles[0] = driver;
    return 0;
}

static int get_devices(void *owner, uint32_t *count, void **handles) {
    *count = 2;
    if (handles) handles[0] = discrete, handles[1] = integrated;
    return owner != driver;
}

static int get_properties(void *device, struct properties *out) {
    out->type = 1;
    out->model = device == integrated ? 0x7D55 : 0x56A0;
    out->flags = device == integrated;
    strcpy(out->name, device == integrated ? "Intel Arc Graphics" : "Intel Arc A770");
    return out->stype != 0x3;
}

static int get_pci(void *device, struct pci *out) {
    out->bus = device == integrated ? 0 : 0x80;
    out->slot = device == integrated ? 2 : 0;
    return out->stype != 0x10008;
}

static int create_context(void *owner, uint32_t *stype, void **out) {
    *out = context;
    return *stype != 0xD;
}

static int allocate(void *in, uint32_t *stype, size_t size, size_t align, void *on, void **out) {
    if (in != context || *stype != 0x15 || !size || on != discrete) return 0x78000004;
    return started_in == getpid() ? 0 : 0x70000001;
}

int empty_table(int version, void **table) { return 0; }
int zeGetGlobalProcAddrTable(int version, void **table) { return table[0] = init, 0; }
int zeGetDriverProcAddrTable(int version, void **table) { return table[0] = get_drivers, 0; }
int zeGetContextProcAddrTable(int version, void **table) { return table[0] = create_context, 0; }
int zeGetMemProcAddrTable(int version, void **table) { return table[1] = allocate, 0; }
int zeGetDeviceProcAddrTable(int version, void **table) {
    table[0] = get_devices, table[2] = get_properties, table[17] = get_pci;
    return 0;
}
