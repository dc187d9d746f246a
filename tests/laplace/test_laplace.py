"""`dither.laplace` on the models and data that people have."""

import copy
import itertools

import pytest
import torch
from posterior.test_export import assert_matches, opened
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import dither
from benchmarks.data import digits
from dither import metrics
from dither._model import _streams
from dither.errors import InputError, StateError


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


def images(rows=40):
    return torch.randn(rows, 1, 4, 4), torch.randint(3, (rows,))


def laplace(model, data, **options):
    return dither.laplace(model, data, **{"likelihood": "categorical"} | options)


@pytest.mark.parametrize("params", [None, ["0", "5"]])
def test_the_model_is_left_alone_and_the_file_predicts_alike(tmp_path, params):
    model, (x, y) = cnn(), images()
    model(x)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    posterior = laplace(model, DataLoader(TensorDataset(x, y), batch_size=13, shuffle=True), params=params)
    p = posterior.predict(x)
    assert torch.get_rng_state().equal(state) and model.training
    assert all(one.requires_grad and one.grad is None for one in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert posterior.settings["linearised"] == (params is not None)
    torch.testing.assert_close(p.outputs.mean(0), model.eval()(x))
    torch.testing.assert_close(posterior.predict(x, batch_size=7).probs, p.probs)

    posterior.save(tmp_path / "p.safetensors")
    assert dither.load(tmp_path / "p.safetensors", model).predict(x).probs.equal(p.probs)
    assert "no better than a constant" in posterior.diagnose((x, y)).warnings[0]


def test_a_last_layer_exports_and_a_linearised_posterior_says_why_not(tmp_path):
    model, (x, y) = cnn(), images()
    posterior = laplace(model, (x, y)).calibrate(images())
    posterior.export(tmp_path / "p.pt2", x[:3])
    assert_matches(opened(tmp_path / "p.pt2")(x), posterior.predict(x))
    with pytest.raises(StateError, match="linearised"):
        laplace(model, (x, y), params="0").export(tmp_path / "q.pt2", x)
    with pytest.raises(StateError, match="cannot be pruned"):
        posterior.prune(0.5)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.level = nn.Linear(4, 1), nn.Linear(4, 1)
        self.body, self.unused = nn.Linear(2, 4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.body(x).tanh()
        self.unused(hidden)
        return torch.cat([self.mean(hidden), self.level(hidden)], 1)


def test_the_last_layers_are_those_that_the_outputs_come_from_even_if_frozen():
    data = torch.randn(30, 2), torch.randn(30)
    with torch.inference_mode():
        posterior = laplace(TwoHeads().requires_grad_(False), data, likelihood="heteroscedastic")
    assert set(posterior.mean) == {"mean.weight", "mean.bias", "level.weight", "level.bias"}
    assert not posterior.settings["linearised"]


def test_outputs_that_only_look_linear_nearby_are_linearised():
    model = nn.Sequential(nn.Linear(2, 1), nn.ReLU())
    nn.init.constant_(model[0].bias, 50.0)
    assert laplace(model, (torch.randn(9, 2), torch.randn(9) + 50), likelihood="gaussian").settings[
        "linearised"
    ]


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm, self.last = nn.Linear(2, 4), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        return self.last(self.attention(self.lstm(self.first(x))[0])[:, -1])


def test_it_linearises_through_recurrence_and_attention_and_follows_the_inputs():
    model, x, y = Sequences().double(), torch.randn(20, 5, 2).double(), torch.randint(3, (20,))
    posterior = laplace(model, (x, y), params=["first", "attention.linear1"])
    offsets = {name: one[0] - posterior.mean[name] for name, one in posterior.sample(1).items()}
    ahead, behind = (
        torch.func.functional_call(
            model.eval(), {n: posterior.mean[n] + h * one for n, one in offsets.items()}, x
        )
        for h in (1e-6, -1e-6)
    )
    with torch.inference_mode():
        torch.testing.assert_close(posterior.outputs(x.clone(), 1)[0], model(x) + (ahead - behind) / 2e-6)
    assert torch.autograd.gradcheck(lambda rows: posterior.outputs(rows, 2), x[:1].clone().requires_grad_())
    assert laplace(model.float(), (x, y), params="first").predict(x).epistemic.min() > 0


@pytest.mark.slow
def test_lora_adapters():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    lora = peft.LoraConfig(
        r=2, target_modules=["query", "value"], task_type="SEQ_CLS", init_lora_weights=False
    )
    model = peft.get_peft_model(transformers.BertForSequenceClassification(config), lora).eval()
    x = {"input_ids": torch.randint(20, (30, 6))}
    posterior = laplace(model, x | {"labels": torch.randint(2, (30,))}, params=model)
    assert sum("lora" in name for name in posterior.mean) == 4
    torch.testing.assert_close(posterior.outputs(x).mean(0), model(**x).logits)


def test_a_layer_too_wide_for_a_dense_factor_keeps_the_diagonal():
    model, x = nn.Linear(5000, 1, bias=False), torch.randn(20, 5000)
    options = {"likelihood": dither.likelihoods.Gaussian(1.0), "prior": dither.priors.Normal(1.0)}
    posterior = laplace(model, (x, torch.randn(20)), **options)
    torch.testing.assert_close(posterior.std["weight"][0], (x.square().sum(0) + 1).rsqrt())


def test_on_digits_it_knows_more_than_temperature_scaling():
    split = digits()
    known, new = split.y < 5, split.held_out_y < 5
    x, y = split.x[known], split.y[known]
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 5))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    held_out, far = (split.held_out_x[new], split.held_out_y[new]), 3 * torch.rand(300, 64)
    posterior = laplace(model, (x, y)).calibrate(held_out)
    scaled = dither.MAP(model, num_data=len(y)).posterior("categorical").calibrate(held_out)
    own, plain = (
        metrics.auroc(one.predict(held_out[0]).entropy, one.predict(far).entropy)
        for one in (posterior, scaled)
    )
    assert own > plain
    assert posterior.diagnose((x, y), validation=held_out).ok


def test_layers_that_it_cannot_take():
    with pytest.raises(InputError, match=r"'1\.weight', '1\.bias'.*BatchNorm2d"):
        laplace(model := cnn(), images(), params=model)
    with pytest.raises(InputError, match="without groups"):
        laplace(nn.Conv1d(2, 2, 1, groups=2), (torch.randn(5, 2, 3), torch.randint(2, (5, 3))))
    with pytest.raises(InputError, match="MultiheadAttention"):
        laplace(Sequences(), (torch.randn(5, 3, 2), torch.randint(3, (5,))), params="*.out_proj.*")
    nn.utils.parametrizations.weight_norm((model := cnn())[5])
    with pytest.raises(InputError, match="Parametri"):
        laplace(model, images())
    tied = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    tied[1].weight = tied[0].weight
    with pytest.raises(InputError, match="tied"):
        laplace(tied, (torch.arange(5), torch.arange(5)))
    with pytest.raises(InputError, match="found no Linear"):
        laplace(tied[0], (torch.arange(4), torch.arange(4)))
    with pytest.raises(InputError, match=r"priors\.Normal"):
        laplace(cnn(), images(), prior=dither.priors.Laplace(1.0))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Promising(Stream):
    def __len__(self):
        return 50


def test_a_stream_is_read_once_and_must_end_as_it_says(monkeypatch):
    model, (x, y) = cnn(), images()
    rows = list(zip(x, y, strict=True))
    torch.testing.assert_close(laplace(model, Stream(iter(rows))).std, laplace(model, (x, y)).std)
    monkeypatch.setattr(_streams, "MOST_ROWS_WITHOUT_A_LENGTH", 500)
    with pytest.raises(InputError, match="without ending"):
        laplace(model, Stream(itertools.cycle(rows)))
    with pytest.raises(InputError, match="ended after 40 of its 50"):
        laplace(model, Promising(rows))
