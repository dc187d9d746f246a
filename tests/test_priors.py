import numpy as np
import pytest
import torch
from scipy import stats

import dither
from dither.errors import InputError
from dither.priors import Flat, Laplace, Normal, ScaleMixture


def mixture(w):
    return np.logaddexp(np.log(0.3) + stats.norm.logpdf(w, 0, 2), np.log(0.7) + stats.norm.logpdf(w, 0, 0.01))


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (Normal(0.3), lambda w: stats.norm.logpdf(w, 0, 0.3)),
        (Laplace(3), lambda w: stats.laplace.logpdf(w, 0, 3)),
        (ScaleMixture(0.3, 2, 0.01), mixture),
        (Flat(), np.zeros_like),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_log_density_is_scipys_far_into_the_tails(prior, reference, dtype):
    w = torch.tensor([-1000, -3, -0.02, 0, 1e-4, 0.5, 1000], dtype=dtype)
    rounding = 16 * torch.finfo(dtype).eps
    np.testing.assert_allclose(prior.log_prob(w), reference(w.double().numpy()), rtol=rounding, atol=rounding)


def test_the_mixtures_gradient_is_the_wide_parts_in_the_tails():
    w = torch.tensor([-1000.0, 0, 1000], requires_grad=True)
    ScaleMixture(wide_std=2).log_prob(w).sum().backward()
    assert w.grad.tolist() == pytest.approx([250, 0, -250])


@pytest.mark.parametrize(
    ("prior", "pull"),
    [
        (Normal(2), [0.25, -0.5]),
        (Normal(2, center=3), [-0.5, -1.25]),
        (Normal(2, center="current"), [0, 0]),
        (Normal({"weight": torch.tensor([[1, 0.5]])}, center={"weight": torch.ones(1, 2)}), [0, -12]),
        (Laplace(2, center=-1), [0.5, -0.5]),
        (torch.distributions.Normal(0.0, 2.0), [0.25, -0.5]),
        (lambda w: -(w**4), [4, -32]),
    ],
)
def test_a_prior_pulls_towards_its_centre(prior, pull):
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, -2.0]])
    optimizer = dither.SGLD(model, num_data=1, lr=0.125, temperature=0, prior=prior)
    model.weight.grad = torch.zeros(1, 2)
    optimizer.step()
    torch.testing.assert_close(model.weight[0], torch.tensor([1.0, -2.0]) - 0.125 * torch.tensor(pull))


def test_repr_shows_the_settings_but_no_tensors():
    assert repr(Normal(0.5)) == "Normal(std=0.5)"
    assert repr(Laplace(2, center={"weight": torch.zeros(9)})) == "Laplace(scale=2, center={...})"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Normal(0), "std must be above 0"),
        (lambda: Normal(1e-20), "std must be at least"),
        (lambda: Normal("1"), "std must be a finite number"),
        (lambda: Normal(center="curent"), "Did you mean 'current'"),
        (lambda: Laplace(float("inf")), "scale must be a finite number"),
        (lambda: ScaleMixture(pi=1), "pi must be below 1"),
        (lambda: ScaleMixture(0.5, 0.1, 1.0), "must not exceed"),
        (lambda: Normal({"weight": torch.ones(1)}).log_prob(torch.ones(1)), "no single density"),
    ],
)
def test_bad_arguments_are_named(make, words):
    with pytest.raises(InputError, match=words):
        make()
