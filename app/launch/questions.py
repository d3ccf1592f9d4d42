"""Prepares what a job will generate, and tries its metrics before any weight loads."""

from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from app.config.monitor import Monitor, metric_name
from app.config.resolved import ResolvedConfig
from app.data.dataset import Data
from app.data.exchanges import read_exchanges
from app.messages import UserError, say
from app.objectives import Objective
from app.training.evaluation.generation import Questions, Scorer

_RECORDS_IN_TRAINING = 128


def prepare_questions(
    config: ResolvedConfig, data: Data, tokenizer: PreTrainedTokenizerBase, objective: Objective
) -> dict[str, Questions]:
    settings, questions = config.evaluation, {}
    if not settings.metrics:
        return {}
    if not objective.can_generate:
        raise UserError("transformers' `generate` cannot read a prompt bidirectionally. Add evaluation.metrics=[].")
    records, has_calls = settings.records or (_RECORDS_IN_TRAINING if config.data.train else None), False
    for source in config.data.held_out:
        corpus, dataset = data.held_out[source.name], replace(source.config, template_date=data.template_date)
        if records is not None and records < len(corpus):
            say(f"Generating for the first {records:,} of {len(corpus):,} held-out records (evaluation.records).")
        if not (exchanges := read_exchanges(corpus, dataset, tokenizer, records)):
            raise UserError(f"No answer of {dataset.path} is whole within dataset.max_length, so none can be scored.")
        questions[source.name] = Questions(corpus, dataset, exchanges)
        scorer = Scorer(questions[source.name], settings, tokenizer)
        attempts = [scorer(exchange, exchange.answer)[0] for exchange in exchanges]  # a metric's mistake shows here
        if "tool_call" in settings.metrics:
            has_calls |= any(scorer.reader.tool_calls(attempt.expected) for attempt in attempts)
    if "tool_call" in settings.metrics and not has_calls:
        raise UserError(
            "No held-out answer has a tool call in the chat template's syntax, so tool_call would measure nothing. "
            "Check in app.preview that the template writes the calls."
        )
    return questions


def require_monitored_metric(config: ResolvedConfig, objective: Objective) -> None:
    names = ["loss", *objective.weights, "token_accuracy", *map(metric_name, config.evaluation.metrics)]
    names += ["stop_rate"] if config.evaluation.metrics else []
    sets = ["", *(f"/{source.name}" for source in config.data.held_out if source.name)]
    known = list(dict.fromkeys(name + suffix for suffix in sets for name in names))
    if Monitor.of(config.evaluation).key.removeprefix("eval_") not in known:
        raise UserError(
            f"evaluation.monitor is {config.evaluation.monitor}, which this run does not measure. It has "
            f"{', '.join(known)}; evaluation.metrics adds others."
        )
