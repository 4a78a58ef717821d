import importlib
import sys

import pytest


@pytest.fixture
def transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # It would take our kernels.py for the package of that name.
    return importlib.import_module("transformers")
