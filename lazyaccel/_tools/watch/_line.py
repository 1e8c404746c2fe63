"""A place in the source."""

from traceback import FrameSummary

from ..._records import Record


class Line(Record):
    """The number is None when only the module is known."""

    path: str
    line: int | None = None
    source: str | None = None

    @classmethod
    def of(cls, frame: FrameSummary) -> "Line":
        return cls(frame.filename, frame.lineno or None, frame.line or None)

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path
