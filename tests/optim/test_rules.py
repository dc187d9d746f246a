"""Each step against the paper's formula, with float64 autograd for the gradients."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optim.architectures import Vector
from optim.methods import both_paths, build, every_sampler, train
from torch import distributions

from dither import priors

SIZE, N = 37, 20
START = torch.linspace(-1.5, 2.0, SIZE, dtype=torch.float64)
STDS = torch.linspace(0.3, 2.0, SIZE, dtype=torch.float64)
# Adam forgets a gradient's scale unless eps is comparable with it.
ADAM = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 0.3}
# Thousands of roundings of 1e-16, and far below the effect of any wrong term.
ROUNDING = {"rtol": 1e-10, "atol": 1e-12}


def double(value):
    return torch.as_tensor(value, dtype=torch.float64)


def normal(center, std):
    return distributions.Normal(double(center), double(std))


def mixture(pi, wide, narrow, center=0.0):
    parts = normal([center, center], [wide, narrow])
    return distributions.MixtureSameFamily(distributions.Categorical(double([pi, 1 - pi])), parts)


class Quartic(priors.Normal):
    def log_prob(self, offset):
        return -(offset**4)


STUDENT = distributions.StudentT(double(3.0), double(0.1), double(0.5))
NORMAL_PRIORS = {
    "normal": (priors.Normal(0.7), normal(0, 0.7)),
    "shifted": (priors.Normal(0.7, center=0.4), normal(0.4, 0.7)),
    "current": (priors.Normal(0.7, center="current"), normal(START, 0.7)),
    "per_weight": (priors.Normal({"weight": STDS}, center={"weight": -START}), normal(-START, STDS)),
}
# Each prior, and its log-density written independently.
PRIORS = {name: (prior, exact.log_prob) for name, (prior, exact) in NORMAL_PRIORS.items()} | {
    "flat": (priors.Flat(), lambda w: 0 * w),
    "laplace": (priors.Laplace(0.5), distributions.Laplace(double(0), double(0.5)).log_prob),
    "laplace_current": (priors.Laplace(0.5, center="current"), distributions.Laplace(START, 0.5).log_prob),
    "mixture": (priors.ScaleMixture(0.25, 1.5, 0.2), mixture(0.25, 1.5, 0.2).log_prob),
    "mixture_shifted": (priors.ScaleMixture(0.25, 1.5, 0.2, center=1), mixture(0.25, 1.5, 0.2, 1).log_prob),
    "distribution": (STUDENT, STUDENT.log_prob),
    "function": (lambda w: -w.diff().square().sum(), lambda w: -w.diff().square()),
    "subclass": (Quartic(center=0.5), lambda w: -((w - 0.5) ** 4)),
}
# Each family, and its distribution with a given mean and standard deviation.
FAMILIES = {
    "normal": ("normal", distributions.Normal),
    "laplace": ("laplace", lambda mean, std: distributions.Laplace(mean, std / math.sqrt(2))),
    "uniform": (
        distributions.Uniform(double(2.0), double(5.0)),
        lambda mean, std: distributions.Uniform(mean - math.sqrt(3) * std, mean + math.sqrt(3) * std),
    ),
}
every_prior = pytest.mark.parametrize("prior", PRIORS)


def nll(w):
    return (torch.sin(3 * w) + 0.5 * (w - 1) ** 2).sum() / 4


def gradient(function, at):
    leaf = at.detach().requires_grad_()
    return torch.autograd.grad(function(leaf), leaf)[0]


def clip_factor(at, max_grad_norm):
    return 1.0 if max_grad_norm is None else min(1.0, max_grad_norm / gradient(nll, at).norm().item())


def softplus(rho):
    return torch.logaddexp(rho, torch.zeros_like(rho))


def epsilons(count, family="normal", like=START):
    """The ε of seed 0, seen through a posterior that stays at μ = 0 and σ = 1."""
    model = Vector(torch.zeros_like(like))
    optimizer = build("bbb", model, lr=0.0, init_std=1.0, family=family)
    seen = []
    for _ in range(count):
        seen.append(model().detach().double())
        train(optimizer, lambda: model().sum())
    return seen


def sampler_noise(count):
    """The ξ of seed 0, seen through a chain whose step is nothing else."""
    model = Vector(torch.zeros_like(START))
    optimizer = build("sgld", model, lr=0.5, num_data=1, prior=priors.Flat())
    path = [model().detach()]
    for _ in range(count):
        train(optimizer, lambda: 0 * model().sum())
        path.append(model().detach())
    return torch.stack(path).diff(dim=0)


@both_paths
@every_prior
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
def test_map_is_adam_on_the_log_posterior(prior, max_grad_norm, fused):
    prior, log_prior = PRIORS[prior]
    model, w = Vector(START), START.clone().requires_grad_()
    optimizer = build("map", model, num_data=N, prior=prior, max_grad_norm=max_grad_norm, fused=fused, **ADAM)
    train(optimizer, lambda: nll(model()), 5)
    train(
        torch.optim.Adam([w], **ADAM),
        lambda: clip_factor(w, max_grad_norm) * (nll(w) - log_prior(w).sum() / N),
        5,
    )
    torch.testing.assert_close(model.weight, w, **ROUNDING)
    assert optimizer.clipped_fraction == (max_grad_norm is not None)


def check_chain(prior, *, lr, friction=1.0, temperature=1.0, variance=0.0, num_data=N, **options):
    prior, log_prior = PRIORS[prior]
    model = Vector(START)
    if friction != 1 or variance:
        options |= {"friction": friction, "gradient_variance": variance}
    method = "sghmc" if "friction" in options else "sgld"
    optimizer = build(
        method, model, lr=lr, num_data=num_data, prior=prior, temperature=temperature, **options
    )
    train(optimizer, lambda: nll(model()), 5)

    w, v = START, 0.0
    for noise in sampler_noise(5):
        step = lr * clip_factor(w, options.get("max_grad_norm"))
        u = gradient(lambda w: nll(w) - log_prior(w).sum() / num_data, w)
        b = step * num_data * variance / 2
        v = (1 - friction) * v - step * u
        v = v + math.sqrt(2 * max(friction * temperature - b, 0) * step / num_data) * noise
        w = w + v
    torch.testing.assert_close(model.weight.detach(), w, **ROUNDING)


@both_paths
@every_prior
@pytest.mark.parametrize("friction", [1.0, 0.3], ids=["sgld", "sghmc"])
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
def test_samplers_follow_their_formula(prior, friction, max_grad_norm, fused):
    check_chain(prior, lr=0.05, friction=friction, temperature=0.7, max_grad_norm=max_grad_norm, fused=fused)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    lr=st.floats(0, 0.1),
    friction=st.floats(0, 1),
    temperature=st.floats(0, 3),
    variance=st.sampled_from([0.0, 0.01, 10.0]),
    num_data=st.integers(1, 10**6),
)
def test_sghmc_follows_its_formula_for_any_settings(**drawn):
    check_chain("normal", **drawn)


@both_paths
@every_sampler
def test_a_sampler_at_zero_temperature_is_sgd(method, fused):
    model, w = Vector(START), START.clone().requires_grad_()
    options = {"friction": 0.2} if method == "sghmc" else {}
    prior = priors.Normal(0.5)
    optimizer = build(method, model, lr=0.05, num_data=N, prior=prior, temperature=0, fused=fused, **options)
    sgd = torch.optim.SGD([w], lr=0.05, momentum=1 - options.get("friction", 1), weight_decay=4 / N)
    train(optimizer, lambda: nll(model()), 30)
    train(sgd, lambda: nll(w), 30)
    torch.testing.assert_close(model.weight, w, **ROUNDING)


def check_bbb(prior, *, kl, family="normal", draws=1, **options):
    family, q = FAMILIES[family]
    model, k = Vector(START), 0.6
    options |= {"num_data": N, "prior": PRIORS[prior][0], "kl_weight": k, "family": family, "init_std": 0.4}
    optimizer = build("bbb", model, kl=kl, **options, **ADAM)
    for _ in range(4):
        for _ in range(draws - 1):
            nll(model()).backward()
            optimizer.accumulate()
        nll(model()).backward()
        optimizer.step()
        optimizer.zero_grad()

    mean = START.clone().requires_grad_()
    rho = torch.full_like(START, math.log(math.expm1(0.4))).requires_grad_()
    noise = iter(epsilons(4 * draws, family))

    def objective():
        std = softplus(rho)
        w = mean + std * next(noise)
        if kl == "sampled" or prior not in NORMAL_PRIORS:
            divergence = q(mean, std).log_prob(w).sum() - PRIORS[prior][1](w).sum()
        else:
            exact = NORMAL_PRIORS[prior][1]
            cross = ((mean - exact.loc) ** 2 + std**2) / (2 * exact.scale**2)
            divergence = (cross - q(mean, std).entropy()).sum()
        return clip_factor(w, options.get("max_grad_norm")) * (nll(w) + k * divergence / N)

    train(torch.optim.Adam([mean, rho], **ADAM), lambda: sum(objective() for _ in range(draws)) / draws, 4)
    posterior = optimizer.posterior()
    torch.testing.assert_close(posterior.mean["weight"], mean.detach(), **ROUNDING)
    torch.testing.assert_close(posterior.std["weight"], softplus(rho).detach(), **ROUNDING)


@both_paths
@every_prior
@pytest.mark.parametrize("family", FAMILIES)
def test_bbb_with_the_sampled_kl_follows_autograd(prior, family, fused):
    check_bbb(prior, kl="sampled", family=family, fused=fused)


@both_paths
@pytest.mark.parametrize("prior", NORMAL_PRIORS)
@pytest.mark.parametrize("family", FAMILIES)
def test_bbb_with_the_exact_kl_follows_autograd(prior, family, fused):
    check_bbb(prior, kl="exact", family=family, fused=fused)


@both_paths
@pytest.mark.parametrize("prior", ["per_weight", "mixture", "function"])
@pytest.mark.parametrize(("draws", "max_grad_norm"), [(1, 0.5), (3, None), (3, 0.5)])
def test_bbb_averages_draws_and_clips_each_whole_gradient(prior, draws, max_grad_norm, fused):
    check_bbb(prior, kl="auto", draws=draws, max_grad_norm=max_grad_norm, fused=fused)


def test_accumulate_averages_the_gradients_of_points():
    model, w = Vector(START), START.clone().requires_grad_()
    optimizer = build("bbb", model, num_data=N, params=[{"params": "weight", "point": True}], **ADAM)
    for _ in range(3):
        optimizer.zero_grad()
        nll(model()).backward()
        optimizer.accumulate()
        (3 * nll(model())).backward()
        optimizer.step()
    train(torch.optim.Adam([w], weight_decay=1 / N, **ADAM), lambda: 2 * nll(w), 3)
    torch.testing.assert_close(model.weight, w, **ROUNDING)


@both_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("prior", ["normal", "mixture"])
def test_bbb_gradients_hold_for_extreme_weights_and_scales(prior, dtype, fused):
    means = double([-1000, -30, -1, -1e-3, 0, 0.01, 0.5, 8, 1000])
    mean, rho = torch.cartesian_prod(means, double(range(-100, 101))).T.contiguous().to(dtype)
    source, exact = {
        "normal": (priors.Normal(0.7), normal(0, 0.7)),
        "mixture": (priors.ScaleMixture(0.5, 1.0, math.exp(-6)), mixture(0.5, 1.0, math.exp(-6))),
    }[prior]
    model = Vector(mean)
    # Without decay, Adam's first moment is the gradient.
    optimizer = build("bbb", model, num_data=N, prior=source, kl="sampled", betas=(0, 0), fused=fused)
    state = optimizer.state[model.weight]
    state["rho"].copy_(rho)
    drawn = model().detach().double()
    train(optimizer, lambda: model().sum())

    (epsilon,) = epsilons(1, like=mean)
    rho, unit = rho.double(), torch.finfo(dtype).eps
    std, pull = softplus(rho), -gradient(lambda w: exact.log_prob(w).sum(), drawn) / N
    # An exponential turns one rounding of an argument of up to 100 into 100 of its result.
    slack = 256 * unit
    # The fused float32 kernel holds σ at e^-69 or above, to stay clear of denormals.
    allowed = unit * mean.abs() + slack * std + (1 + slack) * math.exp(-69) * epsilon.abs()
    assert ((drawn - mean - std * epsilon).abs() <= allowed).all()
    assert ((state["first"] - (1 + pull)).abs() <= slack * (1 + pull.abs())).all()
    terms = (1 + pull) * epsilon * rho.sigmoid(), rho.sigmoid() / (N * std)
    size = (1 + pull.abs()) * (1 + epsilon.abs()) * rho.sigmoid() + terms[1]
    assert ((state["rho_first"] - (terms[0] - terms[1])).abs() <= slack * size).all()


@pytest.mark.parametrize("prior", NORMAL_PRIORS)
def test_the_kl_to_a_normal_prior_is_exact_and_the_objective_adds_up(prior):
    source, exact = NORMAL_PRIORS[prior]
    model = Vector(START)
    optimizer = build("bbb", model, num_data=N, prior=source, kl_weight=0.25, init_std=0.3)
    train(optimizer, lambda: nll(model()), 3)
    reported, objective = optimizer.kl_divergence(), optimizer.objective(torch.tensor(1.5))
    posterior = optimizer.posterior()
    kl = distributions.kl_divergence(normal(posterior.mean["weight"], posterior.std["weight"]), exact).sum()
    assert reported == pytest.approx(kl.item(), rel=1e-10)
    assert objective == pytest.approx((1.5, 0.25 * reported / N, 1.5 + 0.25 * reported / N), rel=1e-10)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prior", ["laplace", "mixture_shifted", "distribution"])
def test_the_kl_to_another_prior_is_estimated_at_the_current_draw(prior, family):
    (family, q), (source, log_prior) = FAMILIES[family], PRIORS[prior]
    model = Vector(START)
    optimizer = build("bbb", model, prior=source, family=family, init_std=0.3)
    reported = optimizer.kl_divergence()
    expected = -(q(START, double(0.3)).entropy() + log_prior(model())).sum()
    assert reported == pytest.approx(expected.item(), rel=1e-10)
