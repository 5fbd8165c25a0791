"""Making text from users or files safe to show."""

import re

_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")
_QUERY = re.compile(r"(://.*?)\?.*", re.DOTALL)


def printable(text: str) -> str:
    """`text` on one line, with Python's escapes for control characters and lone surrogates."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def without_secrets(text: str) -> str:
    """`text` without a URL's user and password, and cut off at its query, which may be signed."""
    return _QUERY.sub(r"\1?...", _CREDENTIALS.sub("", text))
