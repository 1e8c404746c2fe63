"""Uses a copy of lazyaccel that lies in `host._accel`."""

import importlib.util
import os
import pickle
from pathlib import Path

from host import _accel as accel
from host._accel.testing import assert_import_clean, simulate

if __name__ == "__main__":
    assert importlib.util.find_spec("lazyaccel") is None
    # A child answers, and does not run the host's own code to do so.
    from host._accel._backends.cuda._libcuda import find

    assert find().state == "found"
    assert_import_clean("json")
    try:
        assert_import_clean("eager")
        raise SystemExit("the start was missed")
    except AssertionError as error:
        report = str(error)
    assert "eager.py:1" in report, report
    assert Path("imports").read_text() == "x"

    with simulate(rocm=2), accel.Pool(1, pin=True) as pool:
        assert accel.device_count("rocm") == 2
        assert pool.submit(accel.device_count, "rocm").result() == 1
        assert pool.submit(os.getppid).result() == os.getpid()
    for value in (accel.UnsafeForkError("no"), accel.Device("cuda")):
        assert type(pickle.loads(pickle.dumps(value))) is type(value)
