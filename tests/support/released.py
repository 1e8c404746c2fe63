"""Compares a release's JSON with today's."""

_PROSE = ("reason", "problem", "advice")


def lost(then, now, where=""):
    """Each place where `now` lacks what `then` said. It may add keys, backends and knowledge."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            if key not in now:
                yield f"{where}.{key} is gone"
            elif key == "backends":
                yield from lost(*({b["backend"]: b for b in v} for v in (value, now[key])), where)
            elif key not in _PROSE:
                yield from lost(value, now[key], f"{where}.{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for position, pair in enumerate(zip(then, now, strict=True)):
            yield from lost(*pair, f"{where}[{position}]")
    elif then != now and (then is not None or where.endswith((".current", ".index"))):
        yield f"{where} was {then!r}, and is {now!r}"
