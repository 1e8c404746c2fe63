"""Start each real runtime in a child, and check lazyaccel's answers against it.

It compares the devices' count, identity and order, and what a forked child does with what the
fork tracker foretold. With --package, that package also computes on each device.
Exit 0 if all agrees, 1 if anything differs, 2 if it could not tell.
"""

import argparse
import textwrap

from .._output import add_json_option, say, say_json, table

_ENDINGS = {
    "agrees": (0, "The runtimes agree with lazyaccel."),
    "differs": (
        1,
        "A runtime differs from lazyaccel. If `lazyaccel doctor` finds no cause, please report "
        "this output with the file that `lazyaccel snapshot` writes.",
    ),
    "unknown": (2, "Could not tell. `lazyaccel doctor` may say why."),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help="default: all that are here")
    parser.add_argument("--package", choices=["torch"], help="also run a kernel on each device")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..._tools.verify import overall, verify

    checks = verify(arguments.backends, torch=arguments.package == "torch")
    result = overall(checks)
    code, ending = _ENDINGS[result]
    if arguments.json:
        say_json({"result": result, "checks": checks})
    elif checks:
        rows = [(check.backend, check.subject, check.result, check.detail) for check in checks]
        say(table([("BACKEND", "CHECK", "RESULT", "DETAIL"), *rows]) + "\n")
        for advice in dict.fromkeys(f"{c.backend}: {c.advice}" for c in checks if c.advice):
            say(textwrap.fill(advice, 96, subsequent_indent="  ", break_on_hyphens=False) + "\n")
        is_explained = all(check.advice for check in checks if check.result == "differs")
        say("An accelerator cannot be used." if result == "differs" and is_explained else ending)
    else:
        say("Could not tell: there is no accelerator here, and no runtime to start.")
    return code
