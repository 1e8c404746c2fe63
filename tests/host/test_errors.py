"""Around a third party's code, the host's errors pass and the third party's own do not."""

import pytest

from support import needs
from support.running import shown

pytestmark = needs.posix

PROBE = """
    import functools, lazyaccel, signal, struct
    class Deadline(Exception): ...
    def fail(error, *_):
        del _
        raise error
    class Handler:
        def __call__(self, *_):
            raise Deadline
    def outcome(scan):
        name = f"acme{len(lazyaccel.backends())}"
        fields = {"name": name, "scan": lambda self, details: scan()}
        lazyaccel.register(type("Acme", (lazyaccel.Backend,), fields)())
        try:
            return lazyaccel.probe(name).state
        except BaseException as error:
            return type(error).__name__
"""


def test_a_handlers_error_passes_through_a_plugin():
    code = """
        def interrupted(handler):
            signal.signal(signal.SIGUSR1, handler)
            return outcome(lambda: signal.raise_signal(signal.SIGUSR1))
        partials = [functools.partial(fail, each) for each in (Deadline, TimeoutError, SystemExit)]
        show([interrupted(each) for each in (Handler(), *partials)])
    """
    assert shown(PROBE, code) == ["Deadline", "Deadline", "TimeoutError", "SystemExit"]


def test_a_handler_may_raise_a_class_that_it_has_imported(install):
    install({"limits.py": "class Exceeded(RuntimeError): ..."})
    code = """
        from limits import Exceeded
        signal.signal(signal.SIGUSR1, functools.partial(fail, Exceeded))
        show(outcome(lambda: signal.raise_signal(signal.SIGUSR1)))
    """
    assert shown(PROBE, code) == "Exceeded"


@pytest.mark.wheels
def test_celerys_time_limit_passes_through_a_plugin():
    code = """
        from billiard.pool import soft_timeout_sighandler
        signal.signal(signal.SIGUSR1, soft_timeout_sighandler)
        show(outcome(lambda: signal.raise_signal(signal.SIGUSR1)))
    """
    assert shown(PROBE, code) == "SoftTimeLimitExceeded"


@pytest.mark.parametrize(
    ("handler", "errors"),
    [
        ("signal.SIG_DFL", "Deadline, TimeoutError, SystemExit"),
        ("Handler()", "KeyError, struct.error, TimeoutError(110, 'Connection timed out')"),
        ("print", "KeyError, OSError, RuntimeError"),
    ],
)
def test_a_plugins_own_error_makes_it_broken(handler, errors):
    code = f"""
        signal.signal(signal.SIGUSR1, {handler})
        show([outcome(functools.partial(fail, each)) for each in ({errors})])
    """
    assert shown(PROBE, code) == ["broken"] * 3


def test_a_sandboxs_refusal_is_not_taken_for_a_handlers_error(machine):
    machine.write("dev/dxg")  # Only a child can tell.
    code = """
        def refuse(event, arguments):
            if event == "subprocess.Popen":
                raise RuntimeError("no processes here")
            if event == "open" and "/proc/driver" in str(arguments[0]):
                raise PermissionError("no drivers here")
        sys.addaudithook(refuse), signal.signal(signal.SIGUSR1, Handler())
        show(lazyaccel.probe("cuda").reason)
    """
    assert "no processes here" in shown(PROBE, code)


def test_an_import_blocker_may_look_at_its_caller():
    code = """
        import lazyaccel
        class Blocker:
            def find_spec(self, name, path=None, target=None):
                if name == "torch":
                    importer = sys._getframe(1)
                    raise ImportError(f"{importer.f_code.co_name} may not import torch")
        sys.meta_path.insert(0, Blocker())
        show(lazyaccel.is_built("cuda", "torch"))
    """
    assert shown(code) is False
