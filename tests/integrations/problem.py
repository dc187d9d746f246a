"""Many linear regressions on the same two inputs, so that a short run measures the spread closely.

The inputs are correlated, which makes the marginal σ 1.3 times the mean-field one. A draw's gradient is
about 9 long, so clipping at 1 would always fire. An epoch has three batches, so accumulating two leaves a
short last step.
"""

import pytest
import torch
from torch import nn

import dither

ROWS, BATCH, OUTPUTS, PRIOR_STD = 24, 8, 500, 1.0

_generator = torch.Generator().manual_seed(0)
_mixing = torch.linalg.cholesky(torch.tensor([[1.0, 2 / 3], [2 / 3, 1.0]]))
X = torch.linalg.qr(torch.randn(ROWS, 2, generator=_generator))[0] @ _mixing.T * ROWS**0.5
# No noise is added, which leaves the posterior's spread as it is and keeps the batches' noise small.
Y = X @ torch.randn(2, OUTPUTS, generator=_generator)
PRECISION = X.T @ X + torch.eye(2) / PRIOR_STD**2
MEAN = torch.linalg.solve(PRECISION, X.T @ Y).T
MEAN_FIELD_STD, MARGINAL_STD = PRECISION.diagonal() ** -0.5, PRECISION.inverse().diagonal().sqrt()

# Each method, its settings, and the steps that it needs.
METHODS = {
    "map": (dither.MAP, {"lr": 0.15}, 200),
    "bbb": (dither.BayesByBackprop, {"lr": 0.05, "init_std": 0.05}, 300),
    "ivon": (dither.IVON, {"lr": 0.3, "init_curvature": 1.0, "beta2": 0.98, "clip_radius": 1.0}, 300),
    "vadamw": (dither.VariationalAdamW, {"lr": 0.05}, 600),
    "sgld": (dither.SGLD, {"lr": 0.2, "burn_in": 60, "thin": 2}, 500),
    "sghmc": (dither.SGHMC, {"lr": 0.1, "friction": 0.3, "burn_in": 40, "thin": 2}, 400),
    # The batches' noise lies in a few directions, which hold a careful SGLD to steps too short for a test.
    "tuned_sgld": (dither.SGLD, {"burn_in": 500, "thin": 4, "pace": "brisk"}, 1500),
    "tuned_sghmc": (dither.SGHMC, {"burn_in": 1000, "thin": 2}, 1600),
}
# For runs that are compared with each other. Their 8 steps pass from burn-in to sampling.
SHORT = {name: {"burn_in": 5, "thin": 1} if "thin" in row[1] else {} for name, row in METHODS.items()}
each_method = pytest.mark.parametrize("method", METHODS)


class Regressions(nn.Module):
    """Like many of transformers' models, it takes `num_items_in_batch` and ignores it."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.dropout, self.linear = nn.Dropout(dropout), nn.Linear(2, OUTPUTS, bias=False)
        nn.init.zeros_(self.linear.weight)

    def forward(self, x, labels=None, **_ignored):
        outputs = self.linear(self.dropout(x))
        return outputs if labels is None else {"loss": nll(outputs, labels), "logits": outputs}


def nll(outputs, y):
    return 0.5 * (outputs.float() - y).square().sum(1).mean()


def build(method, model, **changes):
    kind, settings, _ = METHODS[method]
    shared = {"num_data": ROWS, "prior": dither.priors.Normal(PRIOR_STD), "seed": 0}
    return kind(model, **shared | settings | changes)


def steps_for(method):
    return METHODS[method][2]


def moments(optimizer):
    posterior = optimizer.posterior()
    return [next(iter(values.values())) for values in (posterior.mean, posterior.std)]


def own_loop(method, steps, *, group=1, rates=None, **changes):
    """What a stack must match: batches in order, and each step on the mean of a group of them."""
    model = Regressions()
    optimizer = build(method, model, **SHORT[method] | changes)
    scheduler = rates and torch.optim.lr_scheduler.LambdaLR(optimizer, rates)
    groups = torch.arange(ROWS).split(BATCH * group)
    for step in range(steps):
        rows = groups[step % len(groups)]
        optimizer.zero_grad()
        nll(model(X[rows]), Y[rows]).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return moments(optimizer)


def assert_exact_posterior(method, mean, std):
    """Over 500 independent weights a column, the Monte Carlo error of the spread is under 1%."""
    assert ((mean - MEAN) / MARGINAL_STD).square().mean().sqrt() < (0.05 if method == "map" else 0.5)
    if method != "map":
        ratio = std.square().mean(0).sqrt() / (
            MEAN_FIELD_STD if method in ("bbb", "ivon", "vadamw") else MARGINAL_STD
        )
        print(f"{method}: spread {ratio.tolist()} of the exact one")
        assert ratio.tolist() == pytest.approx([1, 1], abs=0.1)


class Editor:
    """After each step of a run at lr=0, checks that the weights are as it left them, and raises them by 1."""

    def __init__(self):
        self.edits = 0

    def edit(self, model):
        (weight,) = model.parameters()
        assert (weight == self.edits).all()
        weight.data.add_(1)
        self.edits += 1
