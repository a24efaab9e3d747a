import importlib
import pathlib

import pytest


@pytest.fixture(scope="module")
def load():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(pathlib.Path(__file__).parents[2])
        yield importlib.import_module("benchmarks.service_load")
