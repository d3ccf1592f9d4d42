"""The paired bootstrap against populations whose true difference is known, and against the paired t interval."""

import numpy as np
import pytest

from app.report.comparison.bootstrap import MacroF1, Mean, paired_interval, whole
from app.report.comparison.measures import statistic


def plain_macro_f1(pairs):
    scores = []
    for label in {label for pair in pairs for label in pair} - {None}:
        right = pairs.count((label, label))
        precision = right / max(sum(predicted == label for _, predicted in pairs), 1)
        recall = right / max(sum(expected == label for expected, _ in pairs), 1)
        scores.append(2 * precision * recall / (precision + recall) if right else 0)
    return sum(scores) / len(scores)


def test_a_resample_gives_the_metric_of_its_records_answers():
    rng = np.random.default_rng(0)

    def answer():
        return {"label": "abc"[rng.integers(3)], "predicted": ["a", "b", "d", None][rng.integers(4)], "n": rng.random()}

    records = [{"answers": [answer() for _ in range(rng.integers(1, 4))]} for _ in range(6)]
    for record in records:
        record |= {"loss": rng.random(), "loss_weight": rng.integers(1, 50)}
    drawn = rng.integers(6, size=(20, 6))
    found = [statistic(name, records, of_objective=name == "loss")(drawn) for name in ("macro_f1", "n", "loss")]
    for row, f1, mean, loss in zip(drawn, *found, strict=True):
        answers = [own for at in row for own in records[at]["answers"]]
        tokens = [records[at]["loss"] for at in row for _ in range(records[at]["loss_weight"])]
        assert f1 == pytest.approx(plain_macro_f1([(own["label"], own["predicted"]) for own in answers]))
        assert (mean, loss) == pytest.approx((np.mean([own["n"] for own in answers]), np.mean(tokens)))


@pytest.mark.parametrize(("records", "t"), [(10, 2.262), (400, 1.966)])
def test_on_normal_data_it_is_the_paired_t_interval(records, t):
    rng = np.random.default_rng(1)
    before = 10 * rng.normal(size=records)  # without pairing, the interval would be 14 times as wide
    gains = rng.normal(0.3, size=records)
    low, high = paired_interval(Mean(before, np.ones(records)), Mean(before + gains, np.ones(records)))
    half = t * gains.std(ddof=1) / records**0.5
    assert (high - low) / 2 == pytest.approx(half, rel=0.08)
    assert (high + low) / 2 == pytest.approx(gains.mean(), abs=0.15 * half)


def accuracies(rng, records):
    hardness = rng.random(records)
    right = [(hardness + rng.normal(0, 0.2, records) < skill).astype(float) for skill in (0.6, 0.7)]
    return [Mean(own, np.ones(records)) for own in right]


def losses(rng, records):
    """Long records gain more, so the mean over tokens is not the mean over records."""
    tokens = rng.integers(1, 100, records).astype(float)
    before = rng.gamma(2, size=records)
    after = before - tokens / 200 + rng.normal(0, 0.2, records)
    return [Mean(own * tokens, tokens) for own in (before, after)]


def classes(rng, records):
    expected = rng.choice([1, 2, 3], (records, 1), p=[0.6, 0.25, 0.15])
    hardness = rng.random((records, 1))
    guesses = [rng.integers(4, size=(records, 1)) for _ in range(2)]
    return [MacroF1(expected, np.where(hardness < skill, expected, guesses.pop())) for skill in (0.5, 0.65)]


@pytest.mark.long
@pytest.mark.parametrize(("population", "records"), [(accuracies, 128), (losses, 32), (classes, 100)])
def test_the_interval_holds_the_true_difference_95_times_in_100(population, records):
    rng = np.random.default_rng(2)
    before, after = map(whole, population(rng, 500_000))
    intervals = [paired_interval(*population(rng, records)) for _ in range(300)]
    assert 0.92 <= np.mean([low <= after - before <= high for low, high in intervals]) <= 0.98
