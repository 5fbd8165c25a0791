"""What to tell someone who used an unknown name."""

from collections.abc import Iterable

_LONGEST_LIST = 12


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence or two: the known names nearest to `name`, and all of them where that helps."""
    import difflib

    names = sorted(known)
    close = difflib.get_close_matches(str(name).lower(), names, n=3)
    parts = [f"Did you mean {' or '.join(map(repr, close))}?"] if close else []
    if not close or len(names) <= _LONGEST_LIST:
        parts.append(f"Known names: {', '.join(names) or 'none'}.")
    return " ".join(parts)
