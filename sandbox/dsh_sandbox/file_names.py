"""Patterns over the names of files, and the names that usually hold secrets. No I/O.

The host's file tools and the index of preloaded folders both go by these, which is why they are in this package.
"""

import fnmatch
import functools
import glob
import re
import unicodedata
from collections.abc import Iterable
from typing import TypeAlias

HIDDEN = (
    ".env", ".env.*", ".env-*", ".env_*", "*.env", ".envrc", ".flaskenv", ".dev.vars",
    "!.env*.example", "!.env*.sample", "!.env*.template", "!example.env", "!sample.env",
    ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker/config.json", ".config/gcloud", ".config/gh",
    ".netrc", ".npmrc", ".pypirc", ".pgpass", ".my.cnf", ".git-credentials", ".htpasswd", ".vault-token",
    ".cargo/credentials*", "credentials.json", ".credentials.json", "client_secret*.json", "service[-_]account*.json",
    "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml", "*.tfstate", "*.tfstate.*",
    "id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk",
    "*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx",
    # Remote URLs hold tokens, and so do the lists of MCP servers.
    "*.git/config", ".git/config.worktree", ".git/modules/*/config", ".git/modules/*/*/config",
    ".git/modules/*/*/*/config", ".hg/hgrc",
    ".mcp.json", "mcp.json", "mcp_config.json", "*mcp_settings.json", "claude_desktop_config.json", ".claude.json",
    ".claude/settings.local.json", ".codex/config.toml", ".codex/auth.json", ".gemini/settings.json",
    ".zed/settings.json", "opencode.json", "opencode.jsonc",
)  # fmt: skip

# The names that editors, file managers and people give to a copy. One group has the original's name.
_COPY = re.compile(
    r"#(.+)#|\.#(.+)|\.(.+)\.(?:sw[a-p]|un~)|(.+?)(?:\.~\d+)?~|(.+?)(?: -)? (?:copy(?: \d+)?|\(\d+\))(\.\w+)?"
    r"|(.+)[._-](?:bak|backup|bkp|old|orig|save|copy|tmp|\d[\d_-]*)"
)
_MAX_NAME_CHARS = 255

Parts: TypeAlias = tuple[str, ...]


def folded(name: str) -> str:
    if name.isascii():
        return name.lower()
    visible = "".join(character for character in name if unicodedata.category(character) != "Cf")
    return unicodedata.normalize("NFD", visible).casefold()


class Patterns:
    """A pattern matches at any depth unless it begins with a slash. One that begins with ``!`` is an exception.

    With ``with_copies``, a pattern also matches a backup of what it matches, such as ``#name#`` or ``name.bak``.
    """

    def __init__(self, patterns: Iterable[str], *, with_copies: bool = False) -> None:
        listed = list(patterns)
        self._with_copies = with_copies
        exceptions = [pattern[1:] for pattern in listed if pattern.startswith("!")]
        self._exceptions = Patterns(exceptions) if exceptions else None
        self._rules = [(pattern, parts_of(pattern)) for pattern in listed if not pattern.startswith("!")]
        self._covering_folder = functools.lru_cache(maxsize=256)(self.covering)
        # Nearly every name matches no rule, and its last part tells so at once.
        leaves = {parts[-1] for _, parts in self._rules if parts}
        self._leaf = re.compile("|".join(["(?!)", *map(fnmatch.translate, {*leaves, *map(glob.escape, leaves)})]))

    def match(self, parts: Parts) -> str | None:
        """The pattern that matches this very name, whatever the folders above it do."""
        while not (self._exceptions and self._exceptions.match(parts)):
            for pattern, wanted in self._rules if not parts or self._leaf.match(parts[-1]) else ():
                tail = parts if pattern.startswith("/") else parts[-len(wanted) :]
                if len(tail) == len(wanted) and begins_with(tail, wanted):
                    return pattern
            copy = self._with_copies and parts and len(parts[-1]) <= _MAX_NAME_CHARS and _COPY.fullmatch(parts[-1])
            if not copy:
                break
            parts = (*parts[:-1], "".join(filter(None, copy.groups())))
        return None

    def concerns(self, parts: Parts) -> bool:
        """Whether the name is covered, or is a folder that a pattern names on the way to a file."""
        folders = (folder for _, wanted in self._rules for folder in wanted[:-1] if folder != "*")
        return bool(self.covering(parts)) or any(begins_with(parts[-1:], (folder,)) for folder in folders)

    def covering(self, parts: Parts) -> str | None:
        """The pattern that matches the name, or a folder above it."""
        if not self._rules:
            return None
        return (self._covering_folder(parts[:-1]) if parts else None) or self.match(parts)


def parts_of(name: str) -> Parts:
    return tuple([part for part in folded(name).split("/") if part not in ("", ".")])


def begins_with(parts: Parts, wanted: Parts) -> bool:
    """Whether the two agree as far as both go. A part stands for itself too, as in ``[id].tsx``."""
    return all(part == each or fnmatch.fnmatchcase(part, each) for part, each in zip(parts, wanted, strict=False))
