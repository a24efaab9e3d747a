"""The placeholders that clients allow in a server's entry, and the files that they name."""

import contextlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from ._config import NEEDS_EXTRA

# The second form, with no dollar sign, is OpenCode's.
_PLACEHOLDER = re.compile(r"\$\{([^{}]+)\}|\{(env:\w+|file:[~./][^{}]*)\}")
# Gemini CLI's form. Other clients take it as text, so it counts only as a whole value, or as in "Bearer $TOKEN".
_BARE_VARIABLE = re.compile(r"(?<!\S)\$([A-Z_][A-Z0-9_]*)\Z")
_HOME = re.compile(r"\A(--?[\w-]+=)?~(?=/)|\A~\Z")
_WORKSPACE = ("workspaceFolder", "workspaceRoot", "cwd", "CLAUDE_PROJECT_DIR")


class NeedsItsClient(ValueError):
    """The entry is no mistake, but it asks for what only the client that it was written for can do."""


@attrs.frozen
class Variables:
    """Relative paths start from ``folder``, and ``${workspaceFolder}`` is ``workspace``."""

    folder: str
    workspace: str

    def expand(self, value: Any, key: str) -> Any:
        """The value of an entry's ``key``: a text, or a list or table of them. Others are left to be refused."""
        if isinstance(value, Mapping):
            return {name: self._expand_item(item, key) for name, item in value.items() if item is not None}
        if isinstance(value, list):
            return tuple(self._expand_item(item, key) for item in value)
        return self._expand_text(value, key) if isinstance(value, str) else value

    def path(self, written: str) -> str:
        return os.path.join(self.folder, os.path.expanduser(written))

    def files_named(self, value: object, key: object = None) -> Iterator[str]:
        """The path of each file that a table takes values from, at any depth, whether or not the table is valid."""
        if isinstance(value, Mapping):
            for name, item in value.items():
                yield from self.files_named(item, name)
        elif isinstance(value, list):
            for item in value:
                yield from self.files_named(item, key)
        elif isinstance(value, str):
            placeholders = [match[1] or match[2] for match in _PLACEHOLDER.finditer(value)]
            written = [each.removeprefix("file:") for each in placeholders if each.startswith("file:")]
            if key in ("env_file", "envFile"):
                with contextlib.suppress(ValueError):
                    written.append(self._expand_text(value, "env_file"))
            yield from filter(os.path.isfile, map(self.path, written))

    def read_env_file(self, written: str) -> dict[str, str]:
        try:
            from dotenv import dotenv_values
        except ModuleNotFoundError:
            raise ValueError(f"'env_file' {NEEDS_EXTRA}") from None

        # A password may hold anything, so the file's values are not expanded.
        values = dotenv_values(stream=io.StringIO(self._read(written, "env_file")), interpolate=False)
        return {name: value for name, value in values.items() if value is not None}

    def _expand_item(self, item: object, key: str) -> object:
        if isinstance(item, list) and key == "oauth":
            return self.expand(item, key)
        # An argument such as 1.10 is more likely a version than the number 1.1.
        if isinstance(item, int) or (isinstance(item, float) and key == "env"):
            return str(item).lower()
        return self._expand_text(item, key) if isinstance(item, str) else item

    def _expand_text(self, text: str, key: str) -> str:
        """Forms are recognised in the text as written, never in what a variable holds."""
        if key in ("env", "headers"):
            text = _BARE_VARIABLE.sub(lambda bare: f"${{env:{bare[1]}}}" if bare[1] in os.environ else bare[0], text)
        if key in ("args", "env"):
            text = _HOME.sub(r"\1${userHome}", text)
        return _PLACEHOLDER.sub(lambda match: self._value_of(match[1] or match[2], key), text)

    def _value_of(self, placeholder: str, key: str) -> str:
        written, has_default, default = placeholder.partition(":-")
        kind, has_kind, name = written.partition(":")
        if not has_kind:
            name = written
        elif kind == "file":
            return self._read(placeholder.removeprefix("file:"), key).strip()
        elif kind != "env":
            variable = re.sub(r"\W", "_", name).upper()
            raise NeedsItsClient(
                f"{key!r} uses ${{{placeholder}}}, which only an editor can fill in; "
                f"write ${{env:{variable}}} in its place, and set that variable"
            )
        value = os.environ.get(name)
        if value is None and not has_kind:
            value = self._predefined(name)
        if value is None and not has_default:
            raise ValueError(
                f"{key!r} uses the variable {name!r}, which is not set; set it, or write ${{NAME:-default}}"
            )
        return value or default

    def _predefined(self, name: str) -> str | None:
        return {
            **dict.fromkeys(_WORKSPACE, self.workspace),
            **dict.fromkeys(("workspaceFolderBasename", "workspaceRootFolderName"), os.path.basename(self.workspace)),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "userHome": os.path.expanduser("~"),
        }.get(name)

    def _read(self, written: str, key: str) -> str:
        path = self.path(written)
        try:
            with open(path, encoding="utf-8-sig") as file:
                return file.read()
        except OSError as error:
            raise ValueError(f"{key!r} needs the file {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ValueError(f"{key!r} needs the file {path}, which is not UTF-8 text; save it as UTF-8") from None
