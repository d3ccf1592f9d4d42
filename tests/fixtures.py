"""The fixtures and hooks of a process that runs tests."""

import gc
import os
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext

import matplotlib
import pytest
from hypothesis import settings

from tests.helpers import ROOT, load, marked, pairs, save_tiny, tiny_tokenizer, write_lines
from tests.shortcuts import shortcuts
from tests.training.cases import end_ranks

pytest_plugins = ["tests.wandb_runs"]

# These folders test what happens once the ranks have started, so even their long tests may take the shortcuts.
_BEHIND_LAUNCH = (
    *("checkpoint", "data", "generation", "model", "objectives"),
    *("parallel", "planning", "releases", "training"),
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if (
            item.path.is_relative_to(ROOT / "tests")
            and item.path.relative_to(ROOT / "tests").parts[0] in _BEHIND_LAUNCH
        ):
            item.add_marker(pytest.mark.shortcuts)
        if marker := item.get_closest_marker("quick_every"):
            if seen[item.function] % marker.args[0]:
                item.add_marker(pytest.mark.long)
            seen[item.function] += 1


def pytest_collection_finish():
    gc.freeze()  # a collection that walks all of torch and transformers takes half a second


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    is_long = item.get_closest_marker("long") and not item.get_closest_marker("shortcuts")
    is_real = is_long or item.get_closest_marker("no_shortcuts")
    with nullcontext() if is_real else shortcuts():
        return (yield)


def pytest_sessionfinish():
    end_ranks()


@pytest.fixture(autouse=True, scope="session")
def own_caches(tmp_path_factory):
    """Downloaded models stay where the user has them; all else is written under the tests' own folder."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = str(tmp_path_factory.mktemp("cache"))
    os.environ.update(MPLCONFIGDIR=matplotlib.get_cachedir())  # its list of fonts takes seconds to make
    os.environ.update(XDG_CACHE_HOME=cache, HF_DATASETS_CACHE=cache, HF_HUB_CACHE=HF_HUB_CACHE)


def _constants():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("app.")]
    return {f"{own.__name__}.{name}": value for own in modules for name, value in vars(own).items() if name.isupper()}


@pytest.fixture(autouse=True, scope="module")
def constants_are_restored():
    """A constant that one test file leaves changed would act on whichever files its worker runs next."""
    before = _constants()
    yield
    changed = [name for name, value in _constants().items() if value is not before.get(name, value)]
    assert not changed, f"This file's tests have left {', '.join(changed)} changed. Use monkeypatch or mock.patch."


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """The folder of a tiny Qwen3, whose template forgets earlier reasoning."""
    return save_tiny(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def masks(tmp_path):
    """Rows to their samples as marked text. `masks.issues` then has the counts, and `masks.said` the words."""

    def of(*rows, template="appending", tokenizer=None, **settings):
        tokenizer = tokenizer or tiny_tokenizer(template)
        of.data = load(write_lines(tmp_path / "data.jsonl", rows), tokenizer, **settings)
        counts = of.data.train.parts[0].store.issue_counts
        of.issues = {name.partition(" ")[0]: count for name, count in counts.counts.items()}
        of.said = "\n".join([*counts.lines(), counts.bookkeeping()])
        return [marked(tokenizer, *pair) for pair in pairs(of.data.train)]

    return of


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real SmolLM2-135M-Instruct, a download of 270 MB."""
    fetch = (
        "from huggingface_hub import snapshot_download as get; "
        "print(get('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['*.json', '*.safetensors', '*.txt']))"
    )
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    result = subprocess.run([sys.executable, "-c", fetch], env=online, capture_output=True, text=True)
    if result.returncode:
        pytest.skip("SmolLM2-135M-Instruct cannot be downloaded")
    return result.stdout.splitlines()[-1]
