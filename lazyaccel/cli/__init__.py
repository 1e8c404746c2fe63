"""The command line: parsing and printing, with no logic of its own."""

from ._main import main as main
