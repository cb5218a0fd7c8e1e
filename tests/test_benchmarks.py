"""CI runs few of the benchmarks, so a renamed module could break one unseen."""

import importlib
import pkgutil

import pytest

import benchmarks


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_each_benchmark_imports_and_says_what_it_is_for(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
