"""Has a copy of this process answer packages' questions, so that only real use starts a runtime."""

from .switch import TABLE, check_question, defer, is_on

__all__ = ["TABLE", "check_question", "defer", "is_on"]
