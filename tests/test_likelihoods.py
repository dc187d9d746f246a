import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from dither import likelihoods
from dither import likelihoods as lk
from dither.errors import InputError


def negative_binomial(outputs, y, dispersion):
    return stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * np.exp(outputs)))


# The likelihood, its outputs for each target, and scipy's log-density. Targets of 0 and 1 suit them all.
CASES = {
    "bernoulli": (lk.Bernoulli, 1, lambda o, y: stats.bernoulli.logpmf(y, special.expit(o))),
    "gaussian": (lambda: lk.Gaussian(std=0.3), 1, lambda o, y: stats.norm.logpdf(y, o, 0.3)),
    "student_t": (lambda: lk.StudentT(5, scale=0.7), 1, lambda o, y: stats.t.logpdf(y, 5, o, 0.7)),
    "negative_binomial": (lambda: lk.NegativeBinomial(0.4), 1, lambda o, y: negative_binomial(o, y, 0.4)),
    "heteroscedastic": (
        lambda: lk.Heteroscedastic(min_std=0.1),
        2,
        lambda o, y: stats.norm.logpdf(y, o[:, : y.shape[1]], np.logaddexp(0, o[:, y.shape[1] :]) + 0.1),
    ),
    "heteroscedastic_t": (
        lambda: lk.HeteroscedasticT(5, min_scale=0.1),
        2,
        lambda o, y: stats.t.logpdf(y, 5, o[:, : y.shape[1]], np.logaddexp(0, o[:, y.shape[1] :]) + 0.1),
    ),
}
each_likelihood = pytest.mark.parametrize(("make", "width", "reference"), CASES.values(), ids=CASES)
LEARNED = {
    "gaussian": (lk.Gaussian, stats.norm.logpdf),
    "student_t": (lk.StudentT, lambda y, o, spread: stats.t.logpdf(y, 4, o, spread)),
    "negative_binomial": (lk.NegativeBinomial, lambda y, o, spread: negative_binomial(o, y, spread)),
}


@each_likelihood
@pytest.mark.parametrize("targets", [1, 3])
def test_nll_is_scipys_summed_over_targets_and_averaged_over_rows(make, width, reference, targets):
    outputs, y = torch.randn(7, width * targets).double(), torch.randint(2, (7, targets)).double()
    expected = reference(outputs.numpy(), y.numpy())
    assert make().nll(outputs, y).item() == pytest.approx(-expected.sum() / 7, rel=1e-12)
    np.testing.assert_allclose(make().distribution(outputs).log_prob(y), expected, rtol=1e-11)


@each_likelihood
def test_gradients_match_finite_differences(make, width, reference):
    outputs, y = torch.randn(4, 2 * width).double().requires_grad_(), torch.randint(2, (4, 2))
    assert torch.autograd.gradcheck(lambda o: make()(o, y), outputs)


@each_likelihood
def test_targets_may_be_a_column_an_array_a_list_or_booleans(make, width, reference):
    outputs, y = torch.randn(5, width), torch.tensor([0.0, 1, 1, 0, 1])
    for form in (y, y.numpy(), y.tolist(), y.bool(), y.long()):
        assert make().nll(outputs, form) == make().nll(outputs, y[:, None])


@each_likelihood
@pytest.mark.parametrize("shape", [(), (1,), (4,), (1, 4), (1, 2), (2, 4), (4, 1), (3, 2)])
def test_shapes_are_never_broadcast(make, width, reference, shape):
    with pytest.raises(InputError, match="y has shape"):
        make().nll(torch.zeros(4, 2 * width), torch.zeros(shape))


@each_likelihood
@pytest.mark.parametrize(("value", "words"), [(np.nan, "NaN"), (np.inf, "an infinite value")])
def test_a_target_that_is_not_finite_is_located(make, width, reference, value, words):
    with pytest.raises(InputError, match=f"y has {words} in row 1"):
        make().nll(torch.zeros(3, width), torch.tensor([0, value, 1]))


@each_likelihood
def test_half_precision_outputs_are_scored_in_single(make, width, reference):
    outputs, y = torch.randn(5, width).bfloat16(), torch.ones(5)
    assert make().nll(outputs, y) == make().nll(outputs.float(), y)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 5), st.integers(2, 6), st.sampled_from([0.1, 1, 1000]))
def test_categorical_is_scipys_log_softmax(rows, classes, scale):
    logits, y = scale * torch.randn(rows, classes).double(), torch.randint(classes, (rows,))
    expected = -special.log_softmax(logits.numpy(), axis=1)[range(rows), y].mean()
    for form in (y, y.float(), y[:, None], y.numpy().astype(np.uint8)):
        assert lk.Categorical().nll(logits, form).item() == pytest.approx(expected, abs=1e-10)


def test_a_sequence_adds_up_its_tokens_and_skips_padding():
    y = torch.tensor([[0, 1, -100], [3, -100, -100]])
    assert lk.Categorical().nll(torch.zeros(2, 3, 4), y).item() == pytest.approx(3 * np.log(4) / 2)


@pytest.mark.parametrize(("kind", "reference"), LEARNED.values(), ids=LEARNED)
def test_a_learned_spread_has_a_value_for_each_output(kind, reference):
    likelihood, outputs, y = kind(), torch.randn(9, 2).double(), torch.randint(5, (9, 2)).double()
    likelihood.nll(outputs, y)
    (learned,) = likelihood.parameters()
    learned.data = torch.tensor([0.5, 2.0]).double().log()
    loss = likelihood.nll(outputs, y)
    assert loss.item() == pytest.approx(-reference(y.numpy(), outputs.numpy(), np.array([0.5, 2])).sum() / 9)
    loss.backward()
    assert (learned.grad != 0).all()

    fresh = kind()
    fresh.load_state_dict(likelihood.state_dict())
    assert fresh.nll(outputs, y) == loss
    with pytest.raises(InputError, match="for 2 outputs"):
        likelihood.nll(torch.zeros(9, 3), torch.zeros(9, 3))


def test_the_noise_starts_at_the_first_batchs_error_or_at_one_if_there_is_none():
    likelihood = lk.Gaussian()
    likelihood.nll(torch.zeros(2, 2), torch.tensor([[3e4, 0], [-3e4, 0]]))
    torch.testing.assert_close(likelihood.std, torch.tensor([3e4, 1]))


def test_large_counts_keep_their_digits_in_single_precision():
    y = torch.tensor([1e6 + 7])
    expected = -negative_binomial(y.log().double().numpy(), y.double().numpy(), 0.1)
    assert lk.NegativeBinomial(0.1).nll(y.log(), y).item() == pytest.approx(expected.item(), rel=1e-6)


def test_a_vanishing_dispersion_gives_the_poisson():
    outputs, y = torch.tensor([0.0, 1, 2]), torch.tensor([0.0, 3, 9])
    expected = -stats.poisson.logpmf(y, outputs.exp()).mean()
    # log Γ(1e8) is 2e9, so double precision leaves about 1e-6.
    assert lk.NegativeBinomial(1e-30).nll(outputs, y).item() == pytest.approx(expected, abs=1e-5)


def test_a_subclass_needs_only_a_distribution():
    class Laplace(lk.Likelihood):
        def distribution(self, outputs):
            return torch.distributions.Laplace(outputs, 2.0)

    outputs, y = torch.randn(6, 1).double(), torch.randn(6).double()
    assert Laplace().nll(outputs, y).item() == pytest.approx(
        -stats.laplace.logpdf(y, outputs[:, 0], 2).mean()
    )


@pytest.mark.parametrize(
    ("likelihood", "width", "y", "words"),
    [
        (lk.Categorical(), 3, [0, 3], "Label 3 is out of range"),
        (lk.Categorical(), 3, [0, -1], "Label -1 is out of range"),
        (lk.Categorical(), 3, [0, 0.5], "whole numbers, got 0.5"),
        (lk.Categorical(), 3, [0, np.nan], "NaN in row 1"),
        (lk.Categorical(), 3, [[1, 0, 1], [0, 1, 0]], "add up to 1"),
        (lk.Categorical(), 3, ["cat", "dog"], "array of numbers"),
        (lk.Categorical(), 1, [0, 1], "bernoulli"),
        (lk.Bernoulli(), 1, [-1, 1], "Label -1 is out of range"),
        (lk.NegativeBinomial(), 1, [-1, 1], "from 0 up, got -1"),
        (lk.NegativeBinomial(), 1, [1.5, 1], "whole numbers from 0 up, got 1.5"),
        (lk.Heteroscedastic(), 3, [0, 1], "two outputs for each target"),
    ],
)
def test_bad_targets_are_named(likelihood, width, y, words):
    with pytest.raises(InputError, match=words):
        likelihood.nll(torch.zeros(2, width), y)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (lk.Gaussian, "std", 0),
        (lk.Gaussian, "std", np.nan),
        (lk.StudentT, "df", 2),
        (lk.NegativeBinomial, "dispersion", -1),
        (lk.Heteroscedastic, "min_std", -1),
        (lk.HeteroscedasticT, "df", 2),
        (lk.HeteroscedasticT, "min_scale", -1),
    ],
)
def test_bad_arguments_are_named(kind, name, value):
    with pytest.raises(InputError, match=f"{name} must be"):
        kind(**{name: value})


def test_a_pickle_names_a_likelihood_by_its_public_path():
    assert b"cdither.likelihoods\nGaussian" in pickle.dumps(likelihoods.Gaussian(), protocol=2)
