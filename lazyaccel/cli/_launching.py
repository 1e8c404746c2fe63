"""`run` and `exec`, which prepare this process and then become the user's program."""

import argparse
import errno
import os
import re
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from ._output import AddCommand, complain

_CANNOT_RUN, _NOT_FOUND = 126, 127
PROGRAM_USAGE = "(SCRIPT | -m MODULE | -c CODE | COMMAND) [ARGS ...]"


def add_commands(add: AddCommand) -> None:
    _configure_run(add("run", _run))
    _configure_exec(add("exec", _exec))


def _configure_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--clean-workers] [--claim] [--question NAME]\n"
    parser.usage += f"                     {PROGRAM_USAGE}"
    add_defer_options(parser)
    add_program_arguments(parser)


def _run(arguments: argparse.Namespace) -> int:
    """Run a program so that it can still fork: lazyaccel.defer() with no edit.

    This process becomes the program, and its Python children are deferred too. The exit code is the
    program's own; or 127 if the command is not found, and 126 if it cannot be run.
    """
    from .._tools.run import launch

    command = program_in(arguments)
    os.environ.update(defer_variables(arguments))
    if launch.escapes(command, os.environ):
        complain("defer() will be off, because that Python is started with -E, -I or -S")
    return _become(command)


def _configure_exec(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-h] [--per-worker N] [--share] [--virtual-rank] [--keep-peers]\n"
        "                      [--bind-cpus] [--backend NAME]\n"
        "                      [--claim [--min-free SIZE] [--timeout SECONDS]] -- COMMAND..."
    )
    parser.add_argument(
        "--per-worker", type=int, default=1, metavar="N", help="devices for each rank (default: 1)"
    )
    parser.add_argument(
        "--share", action="store_true", help="let ranks share devices when there are too few"
    )
    parser.add_argument(
        "--virtual-rank",
        action="store_true",
        help="tell torch, Lightning and JAX that the device is number 0 (sets LOCAL_RANK=0)",
    )
    parser.add_argument(
        "--keep-peers", action="store_true", help="leave the other devices visible, after its own"
    )
    parser.add_argument(
        "--bind-cpus", action="store_true", help="keep to the allowed CPUs next to the devices"
    )
    parser.add_argument("--backend", metavar="NAME", help="default: the one this process would use")
    parser.add_argument(
        "--claim", action="store_true", help="take unclaimed devices, and hold them until the end"
    )
    parser.add_argument(
        "--min-free", type=_size, metavar="SIZE", help="the free memory to insist on, as in 20G"
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="wait this long to claim (inf: for ever)"
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program and its arguments"
    )


def _exec(arguments: argparse.Namespace) -> int:
    """Run a command on its own GPUs: those of its rank, or unclaimed ones.

    The rank is the one given by torchrun, mpirun, srun or the like. With --claim no rank is needed:
    the command gets devices that no other process has claimed. The exit code is the command's own;
    or 127 if it is not found, 126 if it cannot be run, and 2 if it cannot be given its devices.
    """
    from .._workers.launch import bind_cpus, pin_process

    command = _without_dashes(arguments.command)
    if not command:
        raise ValueError("exec needs a command, as in: lazyaccel exec -- python train.py")
    count, backend, share = arguments.per_worker, arguments.backend, arguments.share
    for_ranks = arguments.virtual_rank, arguments.keep_peers
    if arguments.claim:
        from .._workers.claims import claim_for_process

        if any(for_ranks):
            raise ValueError("--virtual-rank and --keep-peers are for ranks, and not for --claim")
        min_free, timeout = arguments.min_free, arguments.timeout or 0
        try:
            claim_for_process(count, backend, share, min_free, timeout, is_in_time=True)
        except KeyboardInterrupt:  # This is the usual way to give up waiting.
            return 128 + signal.SIGINT
    elif (arguments.min_free, arguments.timeout) != (None, None):
        raise ValueError("--min-free and --timeout need --claim")
    else:
        pin_process(None, backend, count, share, *for_ranks, will_exec=True)
    if arguments.bind_cpus and (obstacle := bind_cpus(arguments.backend)):
        complain(f"--bind-cpus has no effect: {obstacle}")
    return _become(command)


def _size(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)(?:([KMGT])(?:IB|B)?)?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500M or 20G")
    return float(match[1]) * (1 << 10 * " KMGT".index(match[2] or " "))


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_mutually_exclusive_group()
    for option, text in (("-m", "run a module"), ("-c", "run a string of Python")):
        kinds.add_argument(option, dest="option", action="store_const", const=option, help=text)
    parser.add_argument("program", nargs=argparse.REMAINDER, help="what to run, and its arguments")


def add_defer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clean-workers",
        action="store_true",
        help="for a parent that computes on the GPU: do not fork multiprocessing's workers from it",
    )
    parser.add_argument(
        "--claim", action="store_true", help="spread the processes that use a GPU over the GPUs"
    )
    add_question_option(parser)


def defer_variables(arguments: argparse.Namespace) -> dict[str, str]:
    from .._tools.run.launch import deferring

    options = {"clean_workers": arguments.clean_workers, "claim": arguments.claim}
    return deferring(arguments.question, **options)


def add_question_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--question",
        action="append",
        default=[],
        metavar="NAME",
        help="also defer this function, named as MODULE:ATTRIBUTE (it can be repeated)",
    )


def program_in(arguments: argparse.Namespace) -> list[str]:
    from .._tools.run.launch import command_for

    words = _without_dashes(arguments.program)
    if not words:
        raise ValueError(f"{arguments.subcommand} needs a script, -m MODULE, -c CODE or a command")
    return command_for(words, arguments.option)


def _without_dashes(words: list[str]) -> list[str]:
    return words[1:] if words[:1] == ["--"] else words


def _become(command: list[str]) -> int:
    """Replace this process. Only if that fails does it return, with a shell's exit code."""
    try:
        _replace_with(command)
    except OSError as error:
        complain(f"cannot run {command[0]!r}: {error.strerror}")
        is_missing = isinstance(error, (FileNotFoundError, NotADirectoryError))
        return _NOT_FOUND if is_missing else _CANNOT_RUN


def _replace_with(command: list[str]) -> NoReturn:
    """Become `command`, found on PATH and run with no shell. Raises OSError if it cannot be run."""
    if not command[0]:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if sys.platform == "win32":
        import subprocess

        # Its exec ends this process at once, and a launcher would take the job for finished.
        child = subprocess.Popen(command)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the command by itself.
        code = child.wait()
        sys.exit(code if code < 1 << 31 else code - (1 << 32))  # A crash's code overflows a C long.
    else:
        # Python ignores these as it starts, keeping no record, and exec would pass that on.
        ignored = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGPIPE, signal.SIGXFSZ)}
        try:
            os.execvpe(command[0], command, _environment())
        finally:
            for number, handler in ignored.items():
                signal.signal(number, handler)


def _environment() -> dict[str, str]:
    # execve refuses a variable with no name, which the kernel lets a parent pass.
    variables = {name: value for name, value in os.environ.items() if name}
    # Under the C locale, Python sets LC_CTYPE as it starts. Only Linux tells what it was before.
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        original = re.search(rb"(?:^|\0)LC_CTYPE=([^\0]*)", file.read())
        variables.pop("LC_CTYPE", None)
        variables.update({"LC_CTYPE": os.fsdecode(original[1])} if original else {})
    return variables
