"""Helpers that the schema tests share."""

import json
import os
import pathlib

import pytest

from dsh_sched import ToolCall, open_runtime, tool


def corpus(name):
    root = os.environ.get("DSH_CORPORA")
    if not root or not (folder := pathlib.Path(root, name)).is_dir():
        pytest.skip(f"DSH_CORPORA does not name a folder that holds {name}")
    return folder


async def run(definition, /, **arguments):
    async with open_runtime() as runtime:
        runtime.register(definition)
        return await runtime.execute(ToolCall("c", definition.name, arguments))


def taking(annotation):
    """A tool whose one parameter, ``subject``, has this type, and the list of what its body was given."""
    seen = []

    async def take(subject):
        seen.append(subject)

    take.__annotations__ = {"subject": annotation}
    return tool(take), seen


def giving(annotation, value):
    async def give():
        return value

    give.__annotations__ = {"return": annotation}
    return tool(give)


def suite_groups():
    """Every group of the JSON Schema Test Suite: a ``schema``, and ``tests`` of ``data`` that is ``valid`` or not."""
    files = sorted(corpus("json-schema-test-suite").glob("*.json"))
    return [group for file in files for group in json.loads(file.read_text("utf-8"))]
