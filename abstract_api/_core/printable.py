"""Making text from users or files safe to show."""


def printable(text: str) -> str:
    """`text` on one line, with Python's escapes for control characters and lone surrogates."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
