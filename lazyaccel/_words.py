"""Wording that several messages share."""


def counted(number: int, noun: str) -> str:
    """As in "1 device" and "2 devices"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def plain(text: str) -> str:
    """One line in which no character can drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
