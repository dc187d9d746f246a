"""A new method with a new kind of distribution is one file, and an entry in the registry."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import dither
from dither._methods import METHODS
from dither._optim import Method, PosteriorOptimizer, adam_update, copies
from dither._posterior import WeightDistribution
from dither._traits import Traits
from dither.errors import InputError


@dataclass(frozen=True)
class Box(WeightDistribution, kind="box"):
    """Each weight is uniform, within `reach` of its center."""

    fixed: dict
    center: dict
    reach: float

    @property
    def varying(self):
        return self.center

    def varying_moments(self, name):
        return (center := self.center[name].double()), torch.full_like(center, self.reach**2 / 3)

    def sample(self, count, key):
        generator = torch.Generator().manual_seed(key)
        for _ in range(count):
            yield self.fixed | {
                name: center + self.reach * (2 * torch.rand(center.shape, generator=generator) - 1)
                for name, center in self.center.items()
            }


class BoxAroundTheMode(Method):
    def __init__(self, stepper, *, reach):
        super().__init__(stepper)
        self.reach = reach

    def updates(self, parts, clip, offsets):
        return [adam_update(part, part.group, 1 / self.stepper.num_data, clip, offsets) for part in parts]

    def distribution(self):
        trained = self.trained
        points, others = ([p for p in trained.params if trained.is_point(p) == one] for one in (True, False))
        fixed = copies(trained.values(points) | trained.buffers())
        return Box(fixed, copies(trained.values(others)), self.reach)


class Boxed(PosteriorOptimizer):
    traits = Traits("boxed", "Boxed", "density")
    compiles = True

    def __init__(self, model, *, num_data, lr=1e-3, reach=0.01, **shared):
        defaults = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8}
        super().__init__(BoxAroundTheMode, model, defaults, num_data=num_data, reach=reach, **shared)


@pytest.mark.parametrize("compiled", [False, True])
def test_it_fits_predicts_is_diagnosed_and_is_saved(compiled, monkeypatch, tmp_path):
    monkeypatch.setitem(METHODS, "boxed", Boxed)
    torch.manual_seed(0)
    x = torch.randn(200, 2)
    y = x @ torch.tensor([1.0, -0.5]) + 0.3 * torch.randn(200)
    options = {"method": "boxed", "reach": 0.02, "epochs": 400, "chains": 2, "seed": 0, "progress": False}
    posterior = dither.fit(nn.Linear(2, 1), (x, y), likelihood="gaussian", compiled=compiled, **options)

    assert (posterior.settings["method"], posterior.settings["compiled"]) == ("boxed", compiled)
    # Four standard errors of least squares.
    torch.testing.assert_close(posterior.mean["weight"], torch.tensor([[1, -0.5]]), rtol=0, atol=0.085)
    assert posterior.std["weight"].min() >= 0.02 / 3**0.5 - 1e-6
    assert posterior.diagnose().ok
    assert not posterior.diagnose(validation=(x, -y)).ok

    posterior.save(tmp_path / "file")
    monkeypatch.delitem(METHODS, "boxed")
    loaded = dither.load(tmp_path / "file", nn.Linear(2, 1))
    assert torch.equal(loaded.predict(x).log_prob(y), posterior.predict(x).log_prob(y))
    assert loaded.diagnose().ok


def test_it_gets_the_shared_keywords_and_is_refused_what_it_cannot_do(monkeypatch):
    monkeypatch.setitem(METHODS, "boxed", Boxed)
    arguments = nn.Linear(2, 1), (torch.randn(20, 2), torch.randn(20))
    options = {"likelihood": "gaussian", "method": "boxed", "epochs": 2, "progress": False}
    assert dither.fit(*arguments, **options, max_grad_norm=3.0).settings["max_grad_norm"] == 3
    with pytest.raises(InputError, match="does not learn"):
        dither.fit(*arguments, **options, prior=dither.priors.Hierarchical())
    with pytest.raises(InputError, match="cannot act"):
        dither.ThompsonAgent(2, 2, method="boxed")
