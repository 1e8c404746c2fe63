"""Wording that several messages share."""


def counted(number: int, noun: str) -> str:
    """As in "1 device" and "2 devices"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
