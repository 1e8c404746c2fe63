"""Crosses what is installed with what is there, and says what is wrong and what to do."""

from ._examination import findings, summary
from ._installs import findings as install_findings, version_of

__all__ = ["findings", "install_findings", "summary", "version_of"]
