"""Checks whether importing a module starts a runtime."""

from ._check import check_import, check_name
from ._report import describe, describe_unwatched

__all__ = ["check_import", "check_name", "describe", "describe_unwatched"]
