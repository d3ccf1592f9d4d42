import numpy as np
import pytest

from app.config import Objective, ObjectiveConfig
from app.data.sample import Sample
from app.objectives import build_objective
from tests.helpers import masked_logits, tiny_model


def span_rule(name, seed, **settings):
    return build_objective(ObjectiveConfig(name, options=settings)).sample_spec(seed, eos=2).span_rule


@pytest.mark.parametrize("seed", range(5))
def test_random_spans_keep_to_their_limits_and_their_documents(seed):
    ids = np.random.default_rng(seed).integers(3, 500, 600).astype(np.int32)
    ids[[4, 5, 200, 599]] = 2
    rule = span_rule(Objective.semi_causal, seed, span_length=9, span_share=0.4)
    sample = rule(Sample(ids, np.arange(600) > 0), epoch=1)
    bounds = np.array(sample.spans)
    assert 0.35 * 600 < np.diff(bounds).sum() <= 0.4 * 600 and 2 <= np.diff(bounds).min() <= np.diff(bounds).max() <= 9
    assert (np.diff(bounds.ravel()) >= 0).all() and not any(2 in ids[start:end] for start, end in bounds)
    inside = {at for start, end in bounds for at in range(start + 1, end)}
    assert set(np.flatnonzero(~sample.supervised)) == {0, *inside}
    again, later = (rule(Sample(ids, np.arange(600) > 0), epoch).spans for epoch in (1, 2))
    assert again == sample.spans != later


@pytest.mark.parametrize(("name", "first"), [(Objective.prefix_lm, 12), (Objective.semi_causal, 1)])
def test_no_position_sees_the_token_that_it_predicts(name, first):
    ids, model = np.arange(10, 40, dtype=np.int32), tiny_model("llama")
    settings = {"span_length": 6, "span_share": 0.5} if name is Objective.semi_causal else {}
    sample = span_rule(name, 0, **settings)(Sample(ids, np.arange(30) >= first), 1)
    logits = masked_logits(model, ids.tolist(), sample.spans)
    for target in range(1, 30):
        changed = masked_logits(model, np.where(np.arange(30) == target, 99, ids).tolist(), sample.spans)
        assert changed[target - 1].equal(logits[target - 1]) == sample.supervised[target]
