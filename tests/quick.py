"""Which tests run, and in what order. This is a pytest plugin.

Tests marked ``thorough`` repeat another with more seeds, and run only under ``pytest --thorough``.

``pytest --quick`` leaves out the tests that start a process or are marked ``slow``.
Whether a test starts a process is read from its source, and that of its fixtures and helpers, so most need no
mark. One that is missed only makes the run slower.
"""

import functools
import inspect
import os
import pathlib
import re

import pytest

TESTS = pathlib.Path(__file__).parent
# Nearly all of these start processes, or take seconds to import the SDK that they test.
LEFT_OUT = {"cli", "conformance", "integrations", "mcp_tests", "programs", "providers", "service", "test_docs.py"}
LEFT_OUT |= {"log/test_log_commands.py", "log/test_log_page.py", "log/test_log_sharing.py"}
# Nearly all of these are slow, or try thousands of inputs.
LEFT_OUT |= {"test_public_api.py", "testing"}
LEFT_OUT |= {"schemas/test_large_values.py", "schemas/test_linear_cost.py", "schemas/test_verdicts.py"}
# Their files are many and short. Workers take them last, and so end at nearly the same time.
LAST = {"aio", "policies", "reference", "scheduler", "schemas"}
STARTS_A_PROCESS = re.compile(
    r"""subprocess|multiprocessing|sys\.executable|warm\.|os\.fork|run_code|program\(|"(ptc|both|shell)"|playwright|Postgres|ProcessPool"""
)

source_of = functools.cache(inspect.getsource)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that are slow or start a process")
    parser.addoption("--thorough", action="store_true", help="run seeded tests with all their seeds")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes about a second or more, so --quick leaves it out")
    config.addinivalue_line("markers", "thorough: repeats a test with more seeds, so only --thorough runs it")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("quick") and collection_path in {TESTS / name for name in LEFT_OUT}) or None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("thorough"):
            return config.getoption("thorough")
        return not config.getoption("quick") or is_quick(item)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: item.nodeid.split("/")[1] in LAST)


def pytest_xdist_auto_num_workers():
    """One more than there are cores, since tests spend some of their time waiting."""
    return os.cpu_count() + 1


def is_quick(item):
    if item.get_closest_marker("slow") or "postgres" in item.name:
        return False
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    return not any(names_a_process(inspect.unwrap(function)) for function in (item.function, *fixtures))


@functools.cache
def names_a_process(function):
    return any(STARTS_A_PROCESS.search(source_of(each)) for each in (function, *helpers_of(function)))


def helpers_of(function):
    named = (inspect.unwrap(function.__globals__.get(name)) for name in function.__code__.co_names)
    return [each for each in named if inspect.isfunction(each) and each.__code__.co_filename.startswith(str(TESTS))]
