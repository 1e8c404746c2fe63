"""Code for `running.shown` that uses the real bindings, and reports lazyaccel's verdict."""

VERDICT = """
def verdict(backend):
    import lazyaccel
    hazards = [h for h in lazyaccel.fork_hazards() if h.backend == backend]
    assert lazyaccel.is_fork_safe() == (not lazyaccel.fork_hazards())
    if lazyaccel.in_bad_fork(backend):
        assert hazards and not lazyaccel.is_initialized(backend)
        return "poisoned"
    if lazyaccel.is_initialized(backend):
        assert hazards[0].certain
        return "started"
    return "clean" if not hazards else "failed" if hazards[0].certain else "uncertain"
"""

CUDA = """
import ctypes
def cu_init():
    return ctypes.CDLL("libcuda.so.1").cuInit(0)
"""

OPENCL = """
def use_opencl():
    import pyopencl as cl
    context = cl.Context(cl.get_platforms()[0].get_devices())
    queue = cl.CommandQueue(context)
    cl.enqueue_copy(queue, cl.Buffer(context, cl.mem_flags.READ_WRITE, 4), b"1234")
    queue.finish()
    return "works"
"""

# The parent's verdict, a forked child's, and what becomes of a child that calls cuInit.
EXPERIMENT = "show([verdict('cuda'), forked(lambda: verdict('cuda')), forked(cu_init)])"
