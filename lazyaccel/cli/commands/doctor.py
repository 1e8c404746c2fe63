"""Say why an accelerator cannot be used, and what to do.

Exit 1 if there is an accelerator that this process cannot use, or that no installed framework
was built for although one is installed; otherwise 0.
"""

import argparse
import textwrap

from ..._detect.choice import current
from ..._words import plain
from .._output import add_json_option, say, say_json


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..._tools.doctor import findings, summary

    found = findings()
    is_ok = not any(finding.is_fault for finding in found)
    if arguments.json:
        say_json({"ok": is_ok, "current": current(), "findings": found})
    else:
        for finding in found:
            label = "fault" if finding.is_fault else "note"
            about = f" ({finding.backend})" if finding.backend else ""
            say(_paragraph(f"{label}{about}: {finding.problem}", indent=""))
            say(_paragraph(finding.advice, indent="  ") + "\n")
        verdict, *grounds = summary(found).split("\n")
        say("\n".join([_paragraph(verdict, ""), *(_paragraph(each, "  ") for each in grounds)]))
    return 0 if is_ok else 1


def _paragraph(text: str, indent: str) -> str:
    return textwrap.fill(
        plain(text),
        width=96,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
