"""The same step in any layout: real gloo ranks against the stock model, one sample at a time."""

import pytest

from tests.training.cases import CASES, LAYOUTS, Bench, assert_matches_stock, matrix

# The quick suite takes every other case.
QUICK = ["one", None, "cp2", None, "one", None, "dp2", None]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("fp32"), "fp32", "cpu", CASES)


@pytest.mark.parametrize(("layout", "case"), matrix(LAYOUTS, CASES, quick=QUICK))
def test_loss_and_raw_gradients_match_the_stock_model(bench, layout, case):
    results = bench.results(layout, case)
    assert_matches_stock(bench, case, results)
    *_, tokens = bench.reference(case, adapted=tuple(results[0][-1]))
    for _, _, computed, _ in results:
        if case in ("dpo-thd", "prefix-thd") and LAYOUTS[layout][0] == 1:
            assert computed < tokens
        if "shared" in case and LAYOUTS[layout][0] == 1:
            assert (computed < tokens) == case.startswith("shared")
