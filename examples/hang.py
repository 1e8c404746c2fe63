"""Forks after OpenCL has started. The worker hangs, until its alarm ends it."""

import os
import signal

import pyopencl as cl

devices = cl.get_platforms()[0].get_devices()  # looks harmless, and starts the runtime

if os.fork() == 0:
    signal.alarm(3)
    queue = cl.CommandQueue(cl.Context(devices))
    cl.enqueue_marker(queue).wait()
    os._exit(0)

print("the worker hung" if os.wait()[1] else "the worker finished")
