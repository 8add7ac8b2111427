"""Names come from users and peers. In an error, a log or a terminal they stay text.

Every `Error`, and every record of the logger "syncline", passes through `printable`. So no message needs
to escape what it quotes.
"""

import logging


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable_apart(name: str) -> str:
    """For a key, such as a column's heading: different names stay different."""
    return printable(name.replace("\\", "\\\\"))


def _spell_out(record: logging.LogRecord) -> bool:
    if not (message := record.getMessage()).isprintable():
        record.msg = printable(message)
        record.args = ()
    return True


# On the logger, since a program that uses the library brings its own handlers.
logging.getLogger("syncline").addFilter(_spell_out)
