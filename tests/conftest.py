import os
import subprocess
import sys

if not os.environ.get("SPANLOOM_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.update(
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)

import matplotlib
import pytest
from hypothesis import settings

from tests.helpers import load, marked, pairs, save_tiny, tiny_tokenizer, write_lines

pytest_plugins = ["tests.wandb_runs"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def own_caches(tmp_path_factory):
    """Downloaded models stay where the user has them; all else is written under the tests' own folder."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = str(tmp_path_factory.mktemp("cache"))
    os.environ.update(MPLCONFIGDIR=matplotlib.get_cachedir())  # its list of fonts takes seconds to make
    os.environ.update(XDG_CACHE_HOME=cache, HF_DATASETS_CACHE=cache, HF_HUB_CACHE=HF_HUB_CACHE)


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
