"""Text that comes from elsewhere, made safe to pass on."""


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal or a dialog would act on or hide."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
