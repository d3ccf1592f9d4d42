"""A confusion matrix gives the textbook scores, and is drawn for any labels."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.config.scores import detail_name
from app.report import matrix
from app.report.confusion import Confusion
from app.report.findings import Example, Findings
from app.report.page import render


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abcdxy")), min_size=1, max_size=30))
def test_the_scores_are_those_of_the_definitions(pairs):
    expected = {"accuracy": sum(label == answer for label, answer in pairs) / len(pairs)}
    f1 = []
    for name in {name for pair in pairs for name in pair} - set("xy"):
        found = [label == name for label, answer in pairs if answer == name]
        wanted = [answer == name for label, answer in pairs if label == name]
        precision, recall = (sum(hits) / len(hits) if hits else 0 for hits in (found, wanted))
        f1.append(2 * precision * recall / (precision + recall) if precision else 0)
        expected |= {f"precision.{name}": precision, f"recall.{name}": recall} if wanted else {}
    assert Confusion.of(pairs, "abcd").scores() == pytest.approx(expected | {"macro_f1": sum(f1) / len(f1)})


def test_any_two_labels_have_different_names_that_a_logger_takes():
    labels = ["C", "C#", "C++", "a b", "a_b", "a/b", "a\nb", "<b>", "👍", "👎", "\ud800", "x" * 300, "x" * 301]
    names = {detail_name("recall", label) for label in labels}
    assert len(names) == len(labels) and all(re.fullmatch(r"recall\.[\w .-]{1,100}", name) for name in names)


def test_of_many_classes_the_most_confused_are_drawn_and_no_answer_is_lost():
    labels = [str(number) for number in range(500)]
    pairs = [(label, label) for label in labels] + [("499", "7")] * 9 + [("7", "?")] * 2
    confusion = Confusion.of(pairs + [("499", str(number)) for number in range(100, 140)], labels)
    grid = matrix.lay_out(confusion)
    assert len(grid.rows) + grid.left_out == 500 and grid.columns[0] == "7"
    rows = {label: {cell.column: cell.answers for cell in grid.rows[label] if cell.answers} for label in ("7", "499")}
    assert rows["7"] == {"7": 1, "(no label)": 2}
    assert (rows["499"]["7"], rows["499"]["(other classes)"], sum(rows["499"].values())) == (9, 18, 50)
    assert len(matrix.class_table({"": confusion})) < 40


def test_labels_stay_text_in_the_report(tmp_path):
    label = '"><script>\x1b' + "long " * 500
    example = Example("d.jsonl:1", {"loss": 2.0}, "Text", "", label=label, predicted="<img>")
    Findings(worst=[example], confusion={"": Confusion.of([(label, "<img>"), ("<img>", "<img>")])}).save(tmp_path)
    page = render("run.html", findings=Findings.read(tmp_path), matrix=matrix, images={}, shown=3)
    assert not re.search("<script|<img|\x1b", page) and "long " * 100 not in page
    assert "predicted <b>&lt;img&gt;</b>" in page and "taken for &lt;img&gt;" in page
