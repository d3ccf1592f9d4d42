import functools

import pytest

from app.config import DatasetConfig, ModelConfig
from app.config.sources import DataSources
from app.launch.data import load_data
from app.objectives import build_objective
from tests.helpers import configure, write_lines
from tests.vision import picture, save_tiny_vision


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return functools.cache(lambda family: save_tiny_vision(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def prepared(tmp_path, vision_model):
    """Prepares rows or a file beside a.png, b.png of the same size, and wide.png. It sets `prepared.tokenizer`."""
    for seed, (name, size) in enumerate({"a": (24, 16), "b": (24, 16), "wide": (70, 30)}.items()):
        picture(seed, *size).save(tmp_path / f"{name}.png")
    objective = build_objective(configure("model.name_or_path=unused", "dataset.path=unused").objective)

    def of(*rows, family="qwen3_vl", model=None, path=None, **settings):
        path = path or write_lines(tmp_path / "data.jsonl", rows)
        config = DatasetConfig(**{"path": str(path), "cache_dir": str(tmp_path / "cache")} | settings)
        base = ModelConfig(name_or_path=str(model or vision_model(family)))
        of.tokenizer, data = load_data(base, DataSources.of(config), objective, 0)
        return data

    return of
