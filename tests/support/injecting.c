/* Wraps the stand-in driver so that cuInit also calls the injection hook, as NVIDIA's does. */
#define cuInit plain_cuInit
#include "libcuda.c"
#undef cuInit

int cuInit(unsigned flags) {
    static int has_injected;
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *tool = path && !has_injected++ ? dlopen(path, RTLD_NOW) : NULL;
    int (*hook)(void) = tool ? dlsym(tool, "InitializeInjection") : NULL;
    if (hook) hook();
    return plain_cuInit(flags);
}
