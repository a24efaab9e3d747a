"""Text that comes from elsewhere, made safe to pass on."""

from typing import Any


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal or a dialog would act on or hide."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def encodable(value: Any) -> Any:
    """JSON data with each lone surrogate spelt out. One in a message would end the SDK's writer."""
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [encodable(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
