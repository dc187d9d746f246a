import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from torch import nn

import dither
from dither import metrics, plots
from dither.errors import InputError


def test_the_most_confident_rows_are_answered_first():
    coverage, risk = metrics.risk_coverage([0.6, 0.01, 0.9, 0.2], [0, 0, 1, 1])
    assert coverage.tolist() == [0.25, 0.5, 0.75, 1] and risk.tolist() == [0, 0, 1 / 3, 0.5]
    assert metrics.aurc([0.6, 0.01, 0.9, 0.2], [0, 0, 1, 1]) == pytest.approx(5 / 24)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=5))
def test_ties_count_as_the_mean_of_their_orders(rows):
    orders = (sorted(order, key=lambda row: row[0]) for order in itertools.permutations(rows))
    wanted = np.mean([np.cumsum([wrong for _, wrong in order]) for order in orders], 0)
    score, y = zip(*rows, strict=True)
    coverage, risk = metrics.risk_coverage(np.zeros(len(y)), y, score=score)
    np.testing.assert_allclose(risk * coverage * len(y), wanted)


def test_a_regression_by_a_field_and_its_plot():
    posterior = dither.BayesByBackprop(nn.Linear(1, 2), num_data=9).posterior("heteroscedastic")
    p, y = posterior.predict(torch.randn(50, 1)), torch.randn(50)
    errors = (p.mean[:, 0] - y).square()[p.epistemic_std[:, 0].argsort()]
    risk = metrics.risk_coverage(p, y, score="epistemic_std")[1]
    assert risk[[9, 49]] == pytest.approx([float(errors[:10].mean()), float(errors.mean())], rel=1e-5)
    axes = plots.risk_coverage(p, y, score={"all": None, "weights": "epistemic_std"}, ax=Figure().subplots())
    assert [line.get_label() for line in axes.lines] == ["all", "weights"]
    np.testing.assert_allclose(axes.lines[1].get_ydata(), risk)
    with pytest.raises(InputError, match="'std'"):
        metrics.aurc(p, y, score="entropy")
    with pytest.raises(InputError, match="score has shape"):
        metrics.aurc(p, y, score=[1, 2])


def test_confidence_as_a_score_ranks_the_right_way():
    posterior = dither.BayesByBackprop(nn.Linear(2, 3), num_data=9).posterior("categorical")
    p, y = posterior.predict(torch.randn(50, 2)), torch.randint(3, (50,))
    assert (
        len({metrics.aurc(p, y, score=one) for one in (None, "confidence", p.confidence, -p.confidence)}) == 1
    )
