"""Which tokens a weight reaches. tests/training/test_equivalence.py checks the step that they give."""

import itertools

import pytest

from app.config import Columns, DatasetKind, Overlong, Rendering, TrainOn
from app.messages import UserError
from tests.helpers import chat, load, resolved, tiny_tokenizer, train, write_lines

ROW = chat({"content": "q1", "weight": 4}, {"content": "a1", "weight": "0.5"}, "q2", "a2") | {"sample_weight": 2}


def weighted_runs(corpus):
    tokenizer, runs = tiny_tokenizer(), []
    for sample in map(corpus.sample, range(len(corpus.lengths))):
        tokens = zip(sample.input_ids[sample.supervised].tolist(), sample.supervised_weights.tolist(), strict=True)
        runs += [
            (tokenizer.decode([t for t, _ in run]), w) for w, run in itertools.groupby(tokens, lambda pair: pair[1])
        ]
    return runs


@pytest.mark.parametrize("rendering", Rendering)
def test_a_tokens_weight_is_its_records_times_its_messages(tmp_path, rendering):
    corpus = load(write_lines(tmp_path / "d.jsonl", [chat("q", "a"), ROW]), rendering=rendering).train
    assert weighted_runs(corpus) == [("a<|im_end|>", 1), ("a1<|im_end|>", 1), ("a2<|im_end|>", 2)]


def test_a_prompts_weight_counts_where_prompts_are_trained(tmp_path):
    assert ("q1", 8) in weighted_runs(
        load(write_lines(tmp_path / "d.jsonl", [ROW]), train_on=TrainOn(prompts=True)).train
    )


def test_weights_follow_their_tokens_through_a_cut_a_shuffle_and_several_chunks(tmp_path):
    rows = [chat("q" * 30, str(at)) | ({"loss_weight": at} if at > 200 else {}) for at in range(300)]
    settings = {"shuffle_seed": 1, "max_length": 12, "overlong": Overlong.truncate_left, "workers": 1}
    runs = weighted_runs(load(write_lines(tmp_path / "d.jsonl", rows), **settings).train)
    assert sorted(runs) == sorted((f"{at}<|im_end|>", at if at > 200 else 1) for at in range(300))


def test_only_weights_other_than_one_change_the_digest(tmp_path):
    rows = [
        chat("q", "a"),
        chat("q", {"content": "a", "weight": 1.0}) | {"weight": 1},
        chat("q", "a") | {"sample_weight": 0.5},
    ]
    plain, ones, halved = (load(write_lines(tmp_path / "d.jsonl", [row])).train.digest for row in rows)
    assert plain == ones != halved


@pytest.mark.parametrize(
    ("settings", "row", "message"),
    [
        ("dataset=text dataset.concatenate=true", {"text": "abc", "sample_weight": 2}, "concatenate=false"),
        (
            "dataset=preference objective=dpo",
            {
                "prompt": chat("q")["messages"],
                "chosen": [{"role": "assistant", "content": "a", "weight": 2}],
                "rejected": "b",
            },
            "give the record the weight",
        ),
    ],
)
def test_a_weight_that_cannot_be_kept_is_refused(tmp_path, qwen, settings, row, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, f"model.name_or_path={qwen} dataset.path={write_lines(tmp_path / 'd.jsonl', [row])}", settings)


@pytest.mark.parametrize("settings", [{}, {"skip_bad_records": True}, {"streaming": True}])
def test_a_bare_weight_column_needs_the_user_to_say_what_it_is(tmp_path, settings):
    (path := tmp_path / "d.csv").write_text("prompt,completion,Weight\nq,a,1\nr,b,72.5\ns,c,0\n")

    def runs(**columns):
        return weighted_runs(
            load(path, kind=DatasetKind.prompt_completion, columns=Columns(**columns), **settings).inspected
        )

    with pytest.raises(UserError, match="d.csv:3: .*72.5.*dataset.columns.weight=weight.*dataset.columns.weight=false"):
        runs()
    assert runs(weight="weight") == [("a<|im_end|>", 1), ("b<|im_end|>", 72.5)]
    assert runs(weight=False) == [(f"{answer}<|im_end|>", 1) for answer in "abc"]
    assert runs(completion="weight") == [(f"{answer}<|im_end|>", 1) for answer in ("1", "72.5", "0")]


def test_a_bare_weight_of_0_or_1_is_a_flag_beside_the_usual_columns(tmp_path):
    rows = [chat("q", "a") | {"weight": 0}, chat("q", "b") | {"weight": 1, "sample_weight": 3}]
    assert weighted_runs(load(write_lines(tmp_path / "d.jsonl", rows)).train) == [("b<|im_end|>", 3)]


def test_the_weight_column_may_have_any_name_that_a_record_has(tmp_path, capsys):
    path = write_lines(
        tmp_path / "d.jsonl", [chat("q", "a") | {"info": {"trust": 2}}, chat("q", "b") | {"loss_weight": 3}]
    )
    assert [weight for _, weight in weighted_runs(load(path, columns=Columns(weight="info.trust")).train)] == [2, 3]
    with pytest.raises(UserError, match="Did you mean info.trust"):
        load(path, columns=Columns(weight="info.trsut"))
    assert [weight for _, weight in weighted_runs(load(path, columns=Columns(weight="weight")).train)] == [1, 3]
    assert "dataset.columns.weight=weight has no effect" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["true", "2", "''"])
def test_the_weight_setting_is_a_name_or_false(value):
    with pytest.raises(UserError, match="dataset.columns.weight is .*or to false"):
        resolved("dataset=chat", "dataset.path=d.jsonl", f"dataset.columns.weight={value}")
