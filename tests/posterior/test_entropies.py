"""Single-precision entropies against the textbook's formulas in decimal arithmetic of 60 digits."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dither._prediction._classification import class_fields


def exact(logits, weights):
    def entropy(probs):
        return -sum(p * p.ln() for p in probs)

    with localcontext(prec=60):
        odds = np.array([[Decimal(logit).exp() for logit in draw] for draw in logits.tolist()])
        shares = np.array([Decimal(weight) for weight in weights.tolist()])
        probs, shares = odds / odds.sum(1, keepdims=True), shares / shares.sum()
        total, aleatoric = entropy(shares @ probs), shares @ [entropy(draw) for draw in probs]
        return float(total), float(aleatoric), float(total - aleatoric)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(lead=st.floats(0, 20), spread=st.sampled_from([0.02, 0.3, 5]), seed=st.integers(0, 1000))
def test_entropies_keep_their_digits_for_sure_rows_and_for_draws_that_agree(lead, spread, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.tensor([lead, 0, -1]) + spread * torch.randn(8, 3, generator=generator)
    weights = torch.rand(8, generator=generator).softmax(0)
    found = class_fields(logits[:, None], weights, binary=False)
    assert [float(field) for field in found[2:]] == pytest.approx(exact(logits, weights), rel=1e-4, abs=1e-13)


def test_infinite_logits_and_a_draw_without_weight_give_exact_zeros():
    logits, weights = torch.tensor([[torch.inf, -torch.inf], [-200, 200]]), torch.tensor([1.0, 0])
    probs, label, *entropies = class_fields(logits, weights, binary=True)
    assert probs.tolist() == label.tolist() == [1, 0]
    assert not torch.stack(entropies).any()
