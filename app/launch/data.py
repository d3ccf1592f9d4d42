"""The run's data in the model's tokens, as training, the preview and `prepare` all load it."""

from transformers import PreTrainedTokenizerBase

from app.config import ModelConfig, ObjectiveConfig
from app.config.sources import DataSources
from app.data.dataset import Data
from app.data.prepare import prepare_data
from app.model.loading import generation_stop_ids, load_tokenizer
from app.model.vocabulary import add_tokens
from app.objectives import span_rule


def load_data(
    model: ModelConfig, sources: DataSources, objective: ObjectiveConfig, seed: int
) -> tuple[PreTrainedTokenizerBase, Data]:
    """With the tokenizer, which now has the template and any new tokens that made the data."""
    tokenizer = load_tokenizer(model)
    add_tokens(tokenizer, model.add_tokens, sources.common.chat_template)
    spans = span_rule(objective, seed, tokenizer.eos_token_id)
    return tokenizer, prepare_data(sources, tokenizer, generation_stop_ids(model), spans)
