"""What the template's tests run in workers. It is also a module to preload."""

import ctypes
import os
import sys

import lazyaccel

IMPORTED_IN = os.getpid()


def template():
    """The pid of the process that imported this module, if that was not the worker itself."""
    return IMPORTED_IN if os.getpid() != IMPORTED_IN else None


def start_cuda():
    return [lazyaccel.is_fork_safe(), ctypes.CDLL("libcuda.so.1").cuInit(0)]


def loaded(*names):
    return [name for name in names if name in sys.modules]


def call(connection, function, *arguments):
    connection.send(function(*arguments))


def ask(context, function, *arguments):
    """What a function returns in a new worker."""
    reader, writer = context.Pipe(duplex=False)
    worker = context.Process(target=call, args=(writer, function, *arguments))
    worker.start()
    writer.close()
    result = reader.recv()
    worker.join()
    assert worker.exitcode == 0
    return result


def evaluate(expression):
    return eval(expression)
