/* Really does the copies that torch asks of cudart, which the GPU model alone would drop.
 *
 * Preload it on the model, where a GPU's addresses are the process's own. What is moved to a GPU
 * can then be read back. Kernels still compute nothing.
 */
#include <string.h>

enum { HOST_TO_DEVICE = 1 };

/* If it is set, it is shown the bytes of each copy to a GPU. */
void (*on_upload)(const void *bytes, size_t size);

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream) {
    if (kind == HOST_TO_DEVICE && on_upload) on_upload(from, size);
    memmove(to, from, size);
    return 0;
}
