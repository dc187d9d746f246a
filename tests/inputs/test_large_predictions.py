"""A prediction that is added up draw by draw answers as one that holds all its draws."""

import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dither
from dither import likelihoods, metrics
from dither._posterior import _predicting
from dither._prediction import _large

FIELDS = (
    "probs",
    "label",
    "entropy",
    "aleatoric",
    "epistemic",
    "mean",
    "std",
    "aleatoric_std",
    "epistemic_std",
)


def tokens():
    x = torch.randint(9, (40, 5))
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), x, x.roll(1).masked_fill(x == 0, -100)


def images(channels, targets):
    x = torch.randn(40, 1, 4, 3)
    return nn.Conv2d(1, channels, 1), x, targets(x)


PROBLEMS = {
    "tokens": ("categorical", tokens),
    "rows": ("categorical", lambda: (nn.Linear(2, 5), torch.randn(40, 2), torch.randint(5, (40,)))),
    "pixels": ("categorical", lambda: images(3, lambda x: (x[:, 0] > 0).long())),
    "masks": ("bernoulli", lambda: images(1, lambda x: (x[:, 0] > 0).float())),
    "depths": ("gaussian", lambda: images(1, lambda x: x[:, 0] + torch.randn(40, 4, 3))),
    "spreads": ("heteroscedastic_t", lambda: images(2, lambda x: x + torch.randn_like(x))),
    "counts": ("negative_binomial", lambda: images(1, lambda x: x.exp().round())),
}


@pytest.fixture
def small_memory():
    def limited(most=0):
        return mock.patch.object(_predicting, "MOST_OUTPUTS", most)

    with mock.patch.object(_large, "_CACHED_VALUES", 50), mock.patch.object(_large, "MOST_OUTPUTS", 500):
        yield limited


def fitted(name, method="bbb"):
    likelihood, make = PROBLEMS[name]
    model, x, y = make()
    options = {"init_std": 0.3} if method == "bbb" else {"lr": lambda step: 1e-3 / (1 + step), "burn_in": 2}
    posterior = dither.fit(
        model, (x, y), likelihood=likelihood, method=method, epochs=10, progress=False, **options
    )
    return posterior, x, y


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("kind", ["bbb", "sgld", "calibrated"])
@pytest.mark.parametrize(("batch_size", "most"), [(None, 0), (16, 0), (16, 4000)])
def test_every_answer_is_the_same(name, kind, batch_size, most, small_memory):
    posterior, x, y = fitted(name, "sgld" if kind == "sgld" else "bbb")
    posterior = posterior.calibrate((x, y)) if kind == "calibrated" else posterior
    wanted = posterior.predict(x)
    with small_memory(most):
        found = posterior.predict(x, batch_size=batch_size)
    assert isinstance(found, type(wanted)) and repr(found) == repr(wanted)
    assert most or type(found) is not type(wanted)
    answers = [lambda p, field=field: getattr(p, field) for field in FIELDS if hasattr(wanted, field)]
    answers += [lambda p: p.log_prob(y), lambda p: metrics.nll(p, y), lambda p: metrics.aurc(p, y)]
    if isinstance(wanted, dither.Classification):
        answers += [lambda p: p.label_set(0.8), lambda p: p.sample(5), lambda p: p.confidence]
    else:
        answers += [lambda p: p.interval(0.8), lambda p: p.quantile([0.1, 0.6]), lambda p: p.cdf(0.5)]
        answers += [lambda p: p.mean_draws, lambda p: p.sample(5).shape, lambda p: p.quantile(0.3)]
    for answer in [*answers, lambda p: p.outputs]:
        torch.testing.assert_close(answer(found), answer(wanted), atol=1e-5, rtol=1e-4)


def test_no_draws_outputs_outlive_the_next_draws(small_memory):
    made, alive = [], []

    def note(_module, _inputs, outputs):
        alive.append(sum(one() is not None for one in made))
        made.append(weakref.ref(outputs.untyped_storage()))

    model, x, _ = tokens()
    model.register_forward_hook(note)
    posterior = dither.BayesByBackprop(model, num_data=9).posterior("categorical")
    posterior.predict(x[:1], 1)
    made.clear()
    with small_memory():
        p = posterior.predict(x)
    assert len(made) == 32 and max(alive[-32:]) == 0
    assert "outputs" not in vars(p)


def test_a_small_epistemic_part_keeps_its_digits(small_memory):
    model, x, _ = tokens()
    posterior = dither.BayesByBackprop(model, num_data=9, init_std=1e-3).posterior("categorical")
    with small_memory():
        found = posterior.predict(x).epistemic
    probs = posterior.outputs(x).double().softmax(-1)
    wanted = (probs * (probs / probs.mean(0)).log()).sum(-1).mean(0)
    # Each ratio near 1 is rounded by 1e-7, and differs from 1 by 1e-3.
    torch.testing.assert_close(found.double(), wanted, rtol=1e-2, atol=0)


class Noisy(nn.Linear):
    def forward(self, x):
        return F.dropout(super().forward(x))


def test_later_answers_belong_to_the_first_pass(small_memory):
    x = torch.randn(20, 2)
    posterior = dither.BayesByBackprop(Noisy(2, 5), num_data=9).posterior("categorical")
    with small_memory():
        with torch.autocast("cpu"):
            p = posterior.predict(iter_once(x))
        x.zero_()
        state = torch.get_rng_state()
        torch.testing.assert_close(p.outputs.softmax(-1).mean(0), p.probs)
    assert torch.equal(torch.get_rng_state(), state)


def iter_once(x):
    class Once(torch.utils.data.IterableDataset):
        rest = iter(x.split(8))

        def __iter__(self):
            return self.rest

    return DataLoader(Once(), batch_size=None)


def test_it_pickles_and_serves_a_linearised_posterior(small_memory):
    model, x, y = (
        nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3)),
        torch.randn(30, 2),
        torch.arange(30) % 3,
    )
    posterior = dither.laplace(model, (x, y), likelihood=likelihoods.Categorical(), params=model)
    with small_memory():
        p = pickle.loads(pickle.dumps(posterior.predict(x)))
    torch.testing.assert_close(p.log_prob(y), posterior.predict(x).log_prob(y))
