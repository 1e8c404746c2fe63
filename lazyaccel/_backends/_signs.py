"""Signs that several vendors share: an open device node, and the flags that torch keeps."""

from _collections_abc import Callable

from .._host.guest import swallow
from .._host.process import Process
from .._records import Sign


def open_nodes(process: Process) -> set[str]:
    """The open device nodes, by their usual names even where /dev is mounted elsewhere."""
    return {path[path.rindex("/dev/") :] for path in process.open_files() if "/dev/" in path}


def open_node(process: Process, *prefixes: str) -> str | None:
    """An open node that is named by one of `prefixes` and a number."""
    numbered = (path for path in open_nodes(process) if path[-1:].isdigit())
    return min((path for path in numbered if path.rstrip("0123456789") in prefixes), default=None)


def started(process: Process, evidence: str, in_use: Callable[[Process], object]) -> Sign:
    """The sign of a started runtime: an inherited one, if an unseen fork's parent has it too."""
    try:
        parent = process.forked_from()
        if parent is not None and in_use(parent):
            return Sign("inherited", f"{evidence} That was so before this process was forked.")
    except OSError as error:  # The parent has gone, or is another user's.
        swallow(error, strict=True)
    return Sign("started", evidence)


def holding(
    process: Process, libraries: tuple[str, ...], node_of: Callable[[Process], str | None]
) -> Sign | None:
    """The sign of a runtime that is loaded and has its device open."""
    # The library comes first, since listing descriptors costs far more.
    if not process.libraries(*libraries) or not (node := node_of(process)):
        return None
    return started(
        process,
        f"Its runtime is loaded, and {node} is open.",
        lambda parent: node in open_nodes(parent) and parent.libraries(*libraries),
    )


def bad_fork(process: Process, module: str, function: str) -> Sign | None:
    """What a framework's own fork handler has seen. The function only reads a flag."""
    is_bad = process.flag(module, function)
    if is_bad and is_bad():
        return Sign("inherited", f"{module}.{function}() says that it started before the fork.")
    return None


def initialized(process: Process, module: str) -> Sign | None:
    """The flag that a torch device module sets once it has started its runtime."""
    if process.flag(module, "_initialized") is True:
        return Sign("started", f"{module} is initialized.")
    return None
