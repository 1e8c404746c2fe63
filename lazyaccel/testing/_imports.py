"""The import check as an assertion."""

from .._tools.imports import check_import, check_name, describe
from .._words import plain


def assert_import_clean(
    *modules: str, strict: bool = False, timeout: float | None = None, defer: bool = False
) -> None:
    """Import each module in a fresh child, and raise AssertionError unless none starts a runtime.

    An import that could not be checked fails too, and with `strict` so does output to stdout.
    With `defer`, it runs under `lazyaccel.defer()`, and must not need a started driver either.
    `timeout` is in seconds for each import, by default 120. It needs no GPU.
    """
    __tracebackhide__ = True  # pytest shows the caller's line instead.
    if not modules:
        raise TypeError("assert_import_clean needs the name of at least one module")
    checks = [
        check_import(module, timeout=timeout, defer=defer)
        for module in list(map(check_name, modules))
    ]
    faults = [describe(check, strict=strict) for check in checks if check.exit_code(strict=strict)]
    if faults:
        raise AssertionError("\n".join(map(plain, "\n".join(faults).split("\n"))))
