"""Small problems that every rank can make for itself, and solve alone to compare."""

import contextlib

import torch
from torch import distributed as dist
from torch import nn

import dither
from dither import likelihoods, priors

ROWS = 16
LEARNED = priors.Hierarchical(per_input=True)
SAMPLING = {"burn_in": 20, "thin": 2, "prior": LEARNED}
# The keywords of each method, and enough steps to reach all that it does.
METHODS = {
    "map": (dither.MAP, {"lr": 0.01}, 25),
    "bbb": (dither.BayesByBackprop, {"lr": 0.01, "prior": LEARNED}, 25),
    "ivon": (dither.IVON, {"max_std_ratio": 0.02}, 25),
    "vadamw": (dither.VariationalAdamW, {"steps": 40}, 30),
    "sgld": (dither.SGLD, {"lr": 1e-3, **SAMPLING}, 45),
    "sghmc": (dither.SGHMC, {"lr": 1e-3, **SAMPLING}, 45),
    "tuned sgld": (dither.SGLD, SAMPLING | {"burn_in": 50}, 60),
    "tuned sghmc": (dither.SGHMC, SAMPLING | {"burn_in": 50}, 60),
}


@contextlib.contextmanager
def seeded(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield


def network(seed=0):
    """Over two ranks, the first layer's shards are uneven and one of the last layer's is empty."""
    with seeded(seed):
        return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def data():
    with seeded(1):
        x = torch.randn(ROWS, 3, dtype=torch.float64)
        return x, x[:, :1].sin() + 0.3 * torch.randn(ROWS, 1, dtype=torch.float64)


def own_half(*tensors):
    return [tensor.chunk(2)[dist.get_rank()] for tensor in tensors]


def noise_level():
    """Learned, and with a first value that does not depend on a batch."""
    likelihood = likelihoods.Gaussian()
    likelihood.load_state_dict({"log_std": torch.zeros(1, dtype=torch.float64)})
    return likelihood


def build(method, model, **changes):
    kind, options, _ = METHODS[method]
    return kind(model, **{"num_data": ROWS, "likelihood": noise_level(), "seed": 0} | options | changes)


def backward(optimizer, model, x, y, share=1.0):
    (share * optimizer.likelihood.nll(model(x), y)).backward()


def train(optimizer, model, x, y, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        backward(optimizer, model, x, y)
        optimizer.step()


def solved_alone(method, steps=None, **changes):
    model = network()
    optimizer = build(method, model, **changes)
    train(optimizer, model, *data(), steps or METHODS[method][2])
    return optimizer


def summary(posterior):
    x = data()[0]
    return {
        "mean": posterior.mean,
        "std": posterior.std,
        "predicted std": posterior.predict(x, 4).std,
        "scales": posterior.settings.get("prior_scales"),
    }


def assert_alike(posterior, expected):
    """Sums taken in another order differ by 1e-16, which a hundred steps do not grow to 1e-8."""
    torch.testing.assert_close(summary(posterior), summary(expected), rtol=1e-8, atol=1e-8)


def assert_identical(posterior, expected):
    torch.testing.assert_close(summary(posterior), summary(expected), rtol=0, atol=0)
    assert (posterior.settings, posterior.history) == (expected.settings, expected.history)
    assert str(posterior.diagnose()) == str(expected.diagnose())


def recover_known_posterior(wrap, method):
    """Checks the spread and the mean against the exact ones.

    301 outputs are separate regressions on the same two inputs, whose correlation makes the marginal σ 1.4
    times the mean-field one. Averaging over them leaves a Monte Carlo error of about 1%.
    """
    with seeded(2):
        x = 40**0.5 * torch.linalg.qr(torch.randn(40, 2)).Q @ torch.tensor([[1.0, 0.7], [0.0, 0.7]])
        y = x @ torch.randn(2, 301) + torch.randn(40, 301)
    precision = x.T @ x + torch.eye(2)
    mean, marginal = torch.linalg.solve(precision, x.T @ y).T, precision.inverse().diagonal().sqrt()
    exact = precision.diagonal().rsqrt() if method == "bbb" else marginal
    assert (marginal * precision.diagonal().sqrt() > 1.25).all()

    kind, options, steps = {
        "bbb": (dither.BayesByBackprop, {"lr": dither.schedules.Cosine(0.1, 500), "init_std": 0.05}, 500),
        "sghmc": (dither.SGHMC, {"lr": 0.1, "friction": 0.3, "burn_in": 100, "thin": 10}, 700),
        "tuned sghmc": (dither.SGHMC, {"burn_in": 700, "thin": 10}, 1500),
    }[method]
    model = wrap(nn.Linear(2, 301, bias=False))
    optimizer = kind(
        model, num_data=40, prior=priors.Normal(1.0), likelihood=likelihoods.Gaussian(1.0), **options
    )
    train(optimizer, model, *own_half(x, y), steps)
    posterior = optimizer.posterior()
    ratios = posterior.std["weight"].square().mean(0).sqrt() / exact
    error = float(((posterior.mean["weight"] - mean) / marginal).square().mean().sqrt())
    print(f"{method}: σ over the exact one {ratios.tolist()}, error of the mean {error:.2f} σ")
    assert ((ratios - 1).abs() < 0.1).all()
    # The mean of n independent draws is off by σ/sqrt(n), and these runs are worth more than ten.
    assert error < 0.3
    return posterior


def assert_holds_the_mean_and_keeps_edits(wrapped, local=lambda tensor: tensor):
    """`local` gives this rank's part of a parameter."""
    optimizer = build("bbb", wrapped, lr=0.0, init_std=0.3)
    before = [local(parameter.data).clone() for parameter in wrapped.parameters()]
    for edits in range(3):
        train(optimizer, wrapped, *own_half(*data()), 1)
        for parameter, start in zip(wrapped.parameters(), before, strict=True):
            torch.testing.assert_close(local(parameter.data), start + edits)
            local(parameter.data).add_(1)


def assert_keeps_a_padding_row(wrap):
    """Only the second of two shards has it."""
    tokens = torch.arange(ROWS) % 5
    for method, (_, _, steps) in METHODS.items():
        with seeded(0):
            model = wrap(nn.Sequential(nn.Embedding(5, 3, padding_idx=3), nn.Linear(3, 1)).double())
        optimizer = build(method, model)
        train(optimizer, model, *own_half(tokens, data()[1]), steps)
        drawn = optimizer.posterior().sample(4)["0.weight"]
        assert drawn[:, 4].all() and not drawn[:, 3].any()
