from dataclasses import replace

import numpy as np
import pytest

from app.conformance.check import check_template
from app.data.row_tokenizer import RowTokenizer
from app.data.sample import Sample
from tests.helpers import TEMPLATES, run


@pytest.mark.long
def test_the_command_passes_every_kind_of_template(tmp_path):
    count = len(list(TEMPLATES.glob("*.jinja")))
    assert f"{count} right, 0 refused, 0 wrong" in run("conformance", TEMPLATES, cwd=tmp_path).stdout


FAULTS = {
    "starts late": lambda ids, on: (ids, on & np.roll(on, 1)),
    "starts early": lambda ids, on: (ids, on | np.roll(on, -1)),
    "no stop token": lambda ids, on: (ids, on & np.append(on[1:], False)),
    "an extra EOS": lambda ids, on: (np.append(ids, ids[-1]), np.append(on, True)),
    "a doubled first token": lambda ids, on: (np.append(ids[0], ids), np.append(False, on)),
    "trains everything": lambda ids, on: (ids, np.arange(len(on)) > 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_oracle_catches_a_wrong_mask(monkeypatch, fault):
    right = RowTokenizer.__call__

    def faulty(self, fields):
        result = right(self, fields)
        return replace(result, samples=[Sample(*FAULTS[fault](s.input_ids, s.supervised)) for s in result.samples])

    monkeypatch.setattr(RowTokenizer, "__call__", faulty)
    assert "plain" in check_template(TEMPLATES / "appending.jinja", {}).wrong
