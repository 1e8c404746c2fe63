"""Give this rank its own devices, then become COMMAND.

The rank is the one given by torchrun, mpirun, srun or the like. The exit code is the command's
own; or 127 if it is not found, 126 if it cannot be run, and 2 if the rank cannot be pinned.
"""

import argparse

from .. import _program
from .._output import complain


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-h] [--per-worker N] [--share] [--virtual-rank] [--keep-peers]\n"
        "                      [--bind-cpus] [--backend NAME] -- COMMAND..."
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
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program and its arguments"
    )


def run(arguments: argparse.Namespace) -> int:
    from ..._workers.launch import bind_cpus, pin_process

    command = _program.without_dashes(arguments.command)
    if not command:
        raise ValueError("exec needs a command, as in: lazyaccel exec -- python train.py")
    pin_process(
        None,
        arguments.backend,
        arguments.per_worker,
        arguments.share,
        arguments.virtual_rank,
        arguments.keep_peers,
        will_exec=True,
    )
    if arguments.bind_cpus and (obstacle := bind_cpus(arguments.backend)):
        complain(f"--bind-cpus has no effect: {obstacle}")
    return _program.become(command)
