"""Every exception and warning that lazyaccel raises on purpose."""


class LazyAccelError(RuntimeError):
    """The base of every lazyaccel exception."""


class NoAcceleratorError(LazyAccelError):
    """An accelerator was required, and no backend is both built and available."""


class UnsafeForkError(LazyAccelError):
    """A runtime has started here, so a forked child could not use the device."""


class PoisonedForkError(LazyAccelError):
    """This process was forked after a runtime started, and cannot start it again."""


class InitError(LazyAccelError):
    """The runtime was asked to start, and refused."""


class InitCallbackError(LazyAccelError):
    """A callback given to `on_init` raised. Its exception is the `__cause__`."""


class ForbiddenInitError(LazyAccelError):
    """A runtime was started inside `forbid_init()`."""


class AlreadyInitializedError(LazyAccelError):
    """The runtime has already read its mask, so it is too late to pin this process."""


class UnsafeForkWarning(RuntimeWarning):
    """A process forked after a runtime started in it."""


# Tracebacks and pickles then name them as users import them.
for _public in (LazyAccelError, *LazyAccelError.__subclasses__(), UnsafeForkWarning):
    _public.__module__ = __name__.rpartition(".")[0]
