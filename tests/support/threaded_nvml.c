/* NVML as recent drivers reportedly have it: starting it loads libcuda and starts its thread. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

static void *idle(void *unused) { for (;;) pause(); return unused; }

int nvmlInit(void) {
    pthread_t thread;
    dlopen("libcuda.so.1", RTLD_NOW);
    pthread_create(&thread, NULL, idle, NULL);
    return pthread_setname_np(thread, "cuda00001400006");
}

int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
