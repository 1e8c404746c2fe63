"""Starts workers, and gives each its devices.

Like loky, this relies on some of the standard library's internals, because multiprocessing has no
public way to add a start method. The tests run on every supported Python to notice a change.

- A start method is a `Process._Popen`, which pickles under `context.set_spawning_popen`. The worker
  calls `spawn.prepare`, `util._run_after_forkers` and `Process._bootstrap`.
- Descriptors reach it as they do a forkserver's worker, through `_DupFd` and `_inherited_fds`.
- `Process._inheriting` stops an unguarded script from starting workers without end.
- A worker is given its parent's `resource_tracker._resource_tracker._fd`.
- `weakref.finalize._registry` holds a template's finalizers, which its workers must not run, and
  `tempfile._TemporaryFileCloser` its temporary files. It ends with `util._run_finalizers`.
- `ForkingPickler._extra_reducers` and `Pool._setup_queues` let cloudpickle send a cell's function.
- `clean_workers` replaces `_default_context._default_context`, `ForkProcess._Popen`,
  `SemLock.__init__` and `ForkingPickler.dumps`.
- A pin retires a running `forkserver._forkserver`, through its lock, pid and descriptor.
- A claim wraps `os.setsid`, so that a daemon takes it along.
- A worker wraps `builtins.__import__` while it runs the modules in `preload`.
- `threading._register_atexit` finishes a `Pool`'s jobs at exit, and `Future._condition` is made
  safe against Ctrl-C.
"""
