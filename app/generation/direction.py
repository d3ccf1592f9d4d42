"""This module finds whether the monitored metric is better when it is higher or when it is lower."""

import math
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from app.config import EvaluationConfig
from app.config.monitor import Monitor
from app.config.scores import built_in_scores, is_detail, metric_name, users_metrics
from app.generation.prompts import EvalPrompts, Scorer
from app.messages import UserError


def find_monitor(
    config: EvaluationConfig, prompts: dict[str, EvalPrompts], tokenizer: PreTrainedTokenizerBase
) -> Monitor:
    """Return the monitor. A user's metric is followed in the direction in which a right answer beats an empty one."""
    monitor = Monitor.of(config)
    name, _, only_set = monitor.key.removeprefix("eval_").partition("/")
    sets = [prompts[only_set]] if only_set in prompts and only_set else prompts.values()
    monitor = replace(monitor, generated=any(name in own.scores for own in sets))
    is_built_in = name in ("stop_rate", *built_in_scores(config.metrics)) or is_detail(name)
    if config.mode is not None or is_built_in or not monitor.generated:
        return monitor
    specs = sorted(users_metrics(config.metrics), key=lambda spec: metric_name(spec) != name)
    for spec in specs:
        by_set = (Scorer(own, replace(config, metrics=[spec]), tokenizer).gains(own.exchanges) for own in sets)
        if gains := [own[name] for own in by_set if name in own]:
            break
    if (gain := math.fsum(gains)) == 0:
        reason = "scores an empty answer as it does the expected one" if gains else "cannot score an empty answer"
        raise UserError(
            f"evaluation.monitor is {name}, and it is not known whether more or less is better, since your function "
            f"{reason}. Add evaluation.mode=max or evaluation.mode=min."
        )
    return replace(monitor, maximized=gain > 0)
