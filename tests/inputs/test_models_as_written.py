import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dither
from dither import metrics
from dither.errors import InputError, StateError

QUIET = {"progress": False, "seed": 0}
METHODS = ["sghmc", "bbb", "vadamw", "map"]


class Slope(nn.Module):
    """It takes for granted that gradients are on, and that its input asks for them."""

    def __init__(self):
        super().__init__()
        self.potential = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return torch.autograd.grad(self.potential(x).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("method", ["sghmc", "vadamw"])
def test_a_derivative_inside_forward(method):
    x = torch.linspace(-2, 2, 60)[:, None]
    y = x[:, 0].cos() + 0.05 * torch.randn(60)
    posterior = dither.fit(Slope(), (x, y), likelihood="gaussian", method=method, epochs=400, **QUIET)
    with torch.inference_mode():
        assert (posterior.predict(x).mean - y).std() < 0.2
    assert not posterior.outputs(x).requires_grad


def test_a_lazy_module_fits_and_loads(tmp_path):
    x, model = torch.randn(80, 3), nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    y = (x[:, 0] > 0).long()
    first, second = (
        dither.fit(model, (x, y), likelihood="categorical", method="vadamw", epochs=60, **QUIET)
        for _ in range(2)
    )
    first.save(tmp_path / "saved")
    assert metrics.accuracy(first.predict(x), y) > 0.9
    assert torch.equal(dither.load(tmp_path / "saved", model).predict(x).probs, second.predict(x).probs)
    assert model[0].has_uninitialized_params()


class Clamping(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.5, 0.5)
        return super().forward(x)


def with_max_norm(kind=nn.Embedding):
    return nn.Sequential(kind(6, 4, max_norm=1.0), nn.Flatten(), nn.Linear(4, 2))


WRITERS = {
    "max_norm": with_max_norm,
    "bag": lambda: with_max_norm(nn.EmbeddingBag),
    "clamp": lambda: nn.Sequential(nn.Embedding(6, 4), nn.Flatten(), Clamping(4, 2)),
}
TOKENS = (torch.arange(60) % 6)[:, None]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("method", METHODS)
def test_a_layer_that_writes_its_own_weights(name, method):
    model, y = WRITERS[name](), TOKENS[:, 0] % 2
    before = copy.deepcopy(model.state_dict())
    posterior = dither.fit(model, (TOKENS, y), likelihood="categorical", method=method, epochs=300, **QUIET)
    drawn = posterior.sample(2)
    assert metrics.accuracy(posterior.predict(TOKENS), y) == 1
    torch.testing.assert_close(posterior.sample(2), drawn, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", WRITERS)
def test_in_your_own_loop_the_mean_follows_such_writes(name):
    model, y = WRITERS[name](), TOKENS[:, 0] % 2
    optimizer = dither.BayesByBackprop(model, num_data=6000, lr=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(TOKENS), y).backward()
        optimizer.step()
    posterior = optimizer.posterior("categorical")
    size = (
        posterior.mean["2.weight"].abs() / 0.5 if name == "clamp" else posterior.mean["0.weight"].norm(dim=1)
    )
    assert size.max() < 1.2 and metrics.accuracy(posterior.predict(TOKENS), y) == 1
    with posterior.module(1) as lent:
        twin = WRITERS[name]()
        twin.load_state_dict(lent.state_dict())
    torch.testing.assert_close(posterior.outputs(TOKENS)[1], twin(TOKENS))


def test_a_frozen_embedding_with_max_norm_is_left_alone(tmp_path):
    model = with_max_norm()
    before = model[0].weight.clone()
    given = {"likelihood": "categorical", "params": "2", "method": "bbb", "epochs": 5}
    dither.fit(model, (TOKENS, TOKENS[:, 0] % 2), **given, **QUIET).save(tmp_path / "saved")
    assert dither.load(tmp_path / "saved", model).predict(TOKENS).probs.isfinite().all()
    assert torch.equal(model[0].weight, before)


def test_a_write_that_would_add_up_never_reaches_a_stored_draw():
    class Halving(nn.Linear):
        def forward(self, x):
            self.weight.data /= 2
            return super().forward(x)

    posterior, x = dither.MAP(Halving(2, 1), num_data=9).posterior(), torch.randn(3, 2)
    assert torch.equal(posterior.outputs(x), posterior.outputs(x))
    assert torch.equal(
        posterior.outputs(x)[0], F.linear(x, posterior.mean["weight"] / 2, posterior.mean["bias"])
    )


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2, dtype=torch.cfloat), requires_grad=False)
        self.head = nn.Linear(3, 1)

    def forward(self, x):
        return self.head(torch.fft.irfft(torch.fft.rfft(x) * self.gain, n=3))


@pytest.mark.parametrize("method", METHODS)
def test_frozen_complex_weights(method, tmp_path):
    x, model = torch.randn(120, 3), Spectral()
    y = x[:, 0] + 0.1 * torch.randn(120)
    given = {"likelihood": "gaussian", "method": method, "epochs": 400, "checkpoint": tmp_path / "run"}
    dither.fit(model, (x, y), **given, **QUIET).save(tmp_path / "saved")
    assert (dither.load(tmp_path / "saved", model).predict(x).mean - y).std() < 0.2
    assert dither.laplace(model, (x, y), likelihood="gaussian").predict(x).mean.shape == (120,)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("params", [None, "2"])
def test_all_of_it_in_inference_mode(method, params, tmp_path):
    def run():
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), torch.randn(40, 3)
        y = (x[:, 0] > 0).long()
        given = {"likelihood": "categorical", "method": method, "params": params, "epochs": 20}
        dither.fit(model, (x, y), **given, **QUIET).calibrate((x, y)).save(tmp_path / "saved")
        posterior = dither.load(tmp_path / "saved", model)
        return posterior, posterior.predict(x).probs

    with torch.inference_mode():
        posterior, found = run()
    assert torch.equal(found, run()[1])
    point = torch.zeros(2, 3, requires_grad=True)
    assert torch.autograd.grad(posterior.predict(point).probs[0, 0], point)[0].any()


@pytest.mark.parametrize("kind", [dither.SGHMC, dither.SGLD])
def test_one_cycle_on_a_sampler(kind):
    model, x = nn.Linear(3, 1), torch.randn(50, 3)
    optimizer = kind(model, num_data=50, lr=0.01, burn_in=100, thin=10)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=200)
    rates = []
    for _ in range(200):
        optimizer.zero_grad()
        (model(x)[:, 0] - x[:, 0]).square().mean().mul(5).backward()
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert max(rates) == pytest.approx(0.01) and rates[-1] < 1e-5
    assert (optimizer.posterior().mean["weight"] - torch.eye(3)[0]).abs().max() < 0.25


@pytest.mark.parametrize("method", ["bbb", "sghmc"])
def test_a_lent_module_holds_its_draw_and_shares_nothing(method, tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), torch.randn(40, 3)
    before = copy.deepcopy(model.state_dict())
    given = {"likelihood": "gaussian", "method": method, "params": ["1", "2"], "epochs": 100}
    dither.fit(model, (x, x[:, 0]), **given, **QUIET).save(tmp_path / "saved")
    posterior = dither.load(tmp_path / "saved", model)
    outputs = posterior.outputs(x, seed=2)
    with posterior.module(draw=3, seed=2) as lent, posterior.module(draw=4, seed=2) as other:
        torch.testing.assert_close(torch.stack([lent(x), other(x)]), outputs[3:5])
        for tensor in lent.state_dict().values():
            tensor.data += 1
    assert torch.equal(posterior.outputs(x, seed=2), outputs)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(InputError, match="no draw 32"):
        posterior.module(draw=32)


def test_a_linearised_posterior_lends_no_module():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(40, 3)
    with pytest.raises(StateError, match="last layer"):
        dither.laplace(model, (x, x[:, 0]), likelihood="gaussian", params=model).module()


class WithSlope(Slope):
    def forward(self, x):
        return self.potential(x), super().forward(x)


class Mapped(Slope):
    def forward(self, x):
        return torch.func.vmap(self.potential)(x)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

    def forward(self, x):
        return self.body(x, src_key_padding_mask=torch.arange(3).expand(len(x), 3) > 1)[:, 0, :1]


@pytest.mark.parametrize(("kind", "shape"), [(WithSlope, (1,)), (Mapped, (1,)), (Padded, (3, 4))])
def test_looking_for_the_datas_units_breaks_no_model(kind, shape):
    x, y = 10 * torch.randn(20, *shape), 100 * torch.randn(20)
    data, likelihood = ((x, (y, y)), ("gaussian", "gaussian")) if kind is WithSlope else ((x, y), "gaussian")
    posterior = dither.fit(kind(), data, likelihood=likelihood, method="vadamw", epochs=5, **QUIET)
    assert (posterior.head(1) if kind is WithSlope else posterior).predict(x).mean.isfinite().all()
