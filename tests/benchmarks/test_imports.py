import importlib
import pkgutil

import pytest

import benchmarks


@pytest.mark.long
def test_every_benchmark_can_be_imported():
    names = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    names.remove("benchmarks.megatron_check")  # it needs Megatron, which is no dependency
    assert len([importlib.import_module(name) for name in names]) > 30
