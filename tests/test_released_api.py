"""``released_api.txt`` is the public API of 0.1.0. It never changes, and calls to it still fit."""

import ast
import pathlib

import pytest

from test_public_api import public_api

# The changelog has the upgrade steps for these.
REMOVED = ["dsh_sched.Agent.represent_by", "dsh_sched.Scope.represent_by"]
WITH_A_SAFER_DEFAULT = [
    "dsh_sched.Claims",
    *(f"dsh_sched.providers.{name}.run_stream" for name in ("anthropic", "openai_chat", "openai_responses")),
]
RELEASED = pathlib.Path(__file__).with_name("released_api.txt").read_text(encoding="utf-8").splitlines()


def parameters_of(line):
    """Those that can be given by position, and those that cannot, each with its default; then whether it is async."""
    _, bracket, rest = line.removesuffix(" async").partition("(")
    arguments = ast.parse(f"def f{bracket + rest or '()'}: pass").body[0].args
    names = [argument.arg for argument in arguments.posonlyargs + arguments.args]
    defaults = [None] * (len(names) - len(arguments.defaults)) + [ast.unparse(each) for each in arguments.defaults]
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    by_keyword = {argument.arg: default and ast.unparse(default) for argument, default in keywords}
    by_keyword |= {stars: "" for stars, rest in (("*", arguments.vararg), ("**", arguments.kwarg)) if rest}
    return list(zip(names, defaults, strict=True)), by_keyword, (len(arguments.posonlyargs), line.endswith(" async"))


def still_fits(old, new):
    if "(" not in old:
        return True
    (old_positions, old_keywords, old_kind), (positions, keywords, kind) = parameters_of(old), parameters_of(new)
    before, now = dict(old_positions) | old_keywords, dict(positions) | keywords
    return (
        kind == old_kind
        and [name for name, _ in positions[: len(old_positions)]] == [name for name, _ in old_positions]
        and all(name in now and default in (None, now[name]) for name, default in before.items())
        and all(default is not None for name, default in now.items() if name not in before)
    )


def test_released_names_have_gained_only_optional_parameters_or_an_upgrade_step():
    current = {line.partition("(")[0]: line for line in public_api()}
    released = {line.partition("(")[0]: line for line in RELEASED}
    assert [name for name in released if name not in current] == REMOVED
    changed = [name for name, old in released.items() if name in current and not still_fits(old, current[name])]
    assert changed == WITH_A_SAFER_DEFAULT


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a=0, b=1, d=3, *, c=2, e=None)", True),
        ("f(a, b=1, *, c=2, e)", False),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c=2) async", False),
        ("f", False),
    ],
)
def test_which_changes_fit(new, fits):
    assert still_fits("f(a, b=1, *, c=2)", new) == fits
