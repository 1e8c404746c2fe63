"""Where other code hears of the runtimes' real starts under `defer()`. It is cheap to import.

Neither list is called in a copy. A callback may be called more than once for one start.
"""

from _collections_abc import Callable

#: Each is called just before a call that may really start a runtime here, on the caller's thread.
#: That call may fail or start nothing. The callback's exception goes to the caller.
before: list[Callable[[], object]] = []
#: Each is called with a backend's name once its runtime has started, before the call that started
#: it returns. With torch, that is after torch's own set-up, so it may use the device.
after: list[Callable[[str], object]] = []
