"""Crosses what is installed with what is there, and says what is wrong and what to do."""

from ..environment.installers import version_of
from ._examination import findings, summary
from ._installs import findings as install_findings

__all__ = ["findings", "install_findings", "summary", "version_of"]
