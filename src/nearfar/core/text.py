"""Escaping user-supplied text for a terminal."""


def to_printable(text: object) -> str:
    """Escape control characters, so that `text` cannot move the cursor or add a line.

    >>> print(to_printable("car\\x1b[2J"))
    car\\x1b[2J
    """
    string = str(text)
    if string.isprintable():
        return string
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in string)
