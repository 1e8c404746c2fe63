"""busy_host.py SEED [defer]: a program with much to lose, which asks questions at random moments.

What it prints, and leaves in the current folder, depends on the seed alone. Its exit code is the
number of questions that it answered itself.
"""

import contextvars
import ctypes
import gc
import gzip
import logging
import logging.handlers
import os
import queue
import random
import sqlite3
import sys
import tempfile
import threading
import time
from contextlib import suppress

import lazyaccel

QUESTIONS = 6
chance = random.Random(int(sys.argv[1]))
libc, local, variable = ctypes.CDLL(None), threading.local(), contextvars.ContextVar("variable")
log, asked, settled = logging.getLogger("host"), 0, threading.Barrier(4)


def note(name):
    with open(name, "a") as file:
        file.write("x")


class Finalized:
    def __init__(self, name):
        self.name = name

    def __del__(self):
        note(f"finalized-{self.name}")


class Tee:
    def __init__(self):
        self.log = gzip.open("stdout.gz", "wt")  # noqa: SIM115

    def write(self, text):
        return self.log.write(text) and sys.__stdout__.write(text)

    def flush(self):
        self.log.flush()


def question(number):
    print("asking", number)
    log.error("asked %s", number, extra={"lock": threading.Lock()})
    sys.__stdout__.flush()
    return number, os.getpid()


def keep_rows(name):
    """Everything here is half done whenever a question is asked."""
    local.scratch, local.rows = tempfile.TemporaryDirectory(dir="."), open(name, "w")  # noqa: SIM115
    local.database = sqlite3.connect(f"{name}.db")
    local.database.execute("create table numbers (number)")
    local.database.execute("pragma cache_size = 1")  # A transaction spills to the file.
    variable.set(Finalized(name))
    for step in range(QUESTIONS):
        local.rows.write(f"row {step}\n")
        local.database.executemany("insert into numbers values (?)", [("x" * 999,)] * 50)
        if step == 0:
            settled.wait()
        while asked <= step:
            logging.getLogger(f"{name}.{step}").isEnabledFor(logging.INFO)
    local.database.commit()
    local.rows.write(f"{local.database.execute('select count(*) from numbers').fetchall()}")
    local.rows.write(f"{os.path.isdir(local.scratch.name)}")
    for resource in (local.rows.close, local.database.close, local.scratch.cleanup):
        resource()


def multiply():
    settled.wait()
    with suppress(ImportError):
        import numpy

        matrix = numpy.ones((300, 300))
        while asked < QUESTIONS:
            assert (matrix @ matrix)[0, 0] == 300


for moment in ("before", "after_in_parent", "after_in_child"):
    os.register_at_fork(**{moment: lambda moment=moment: note(f"hook-{moment}")})
native_hook = ctypes.CFUNCTYPE(None)(lambda: note("native-hook"))
libc["__register_atfork"](native_hook, None, None, None)
if chance.random() < 0.5:
    sys.addaudithook(lambda event, arguments: None)
sys.stdout = Tee()
records, file = queue.Queue(), logging.FileHandler("log")
log.handlers = [
    logging.handlers.MemoryHandler(99, target=file),
    logging.handlers.QueueHandler(records),
]
if "defer" in sys.argv:
    lazyaccel.defer("__main__:question")

threads = [threading.Thread(target=keep_rows, args=[name]) for name in ("first", "second")]
threads.append(threading.Thread(target=multiply))
for thread in threads:
    thread.start()
settled.wait()
if chance.random() < 0.5:
    gc.freeze()
answered_here = 0
for step in range(QUESTIONS):
    garbage = Finalized("garbage")
    garbage.cycle = garbage
    del garbage
    print("step", step)
    log.warning("step %s", step)
    libc.puts(b"native")
    time.sleep(chance.random() / 20)
    number, pid = question(step)
    assert number == step
    answered_here += pid == os.getpid()
    asked += 1
del thread
while threads:
    threads.pop().join()
gc.collect()
print([each.getMessage() for each in records.queue])
sys.stdout.log.close()
sys.stdout = sys.__stdout__
sys.exit(answered_here)
