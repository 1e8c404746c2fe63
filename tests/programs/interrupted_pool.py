"""Raises KeyboardInterrupt at each place in turn where Python could, and prints what went wrong.

Python looks for signals as a function begins and as a call into C returns.
"""

import faulthandler
import gc
import itertools
import sys

from lazyaccel import Pool


def interrupted(action, place):
    """Whether `action` came as far as that place."""
    places = itertools.count()

    def interrupt(frame, event, function):
        is_with = event == "c_return" and function.__name__ == "__enter__"
        is_with = is_with and frame.f_code.co_name != "__enter__"
        if event in ("call", "c_return") and not is_with and next(places) == place:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        action()
    except (KeyboardInterrupt, RuntimeError):
        pass
    finally:
        sys.setprofile(None)
    return next(places) > place


if __name__ == "__main__":
    faulthandler.dump_traceback_later(100, exit=True)
    gc.disable()
    sys.unraisablehook = lambda _: None  # Closing map's generator is one of the places.
    with Pool(1) as pool:
        pool.submit(abs, 0).result()
        for place in itertools.count():
            if not interrupted(lambda: list(pool.map(abs, range(3))), place):
                break
            assert pool.submit(abs, -1).result(30) == 1
    print(place)
