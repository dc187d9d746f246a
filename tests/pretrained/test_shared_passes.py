"""Prediction runs what does not depend on the draw once, and gives exactly what a pass for each draw does."""

import copy
import random
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pretrained import models
from pretrained.models import SHAREABLE, UNSHAREABLE, Wired, count_rows
from torch import nn

import dither

DRAWS = 6


def mean_field(model, params):
    optimizer = dither.BayesByBackprop(model, num_data=10, params=params, init_std=0.5, seed=0)
    posterior = optimizer.posterior("categorical")
    optimizer.release()
    return posterior


@torch.no_grad()
def pass_by_pass(posterior, model, x):
    drawn, outputs = posterior.sample(DRAWS), []
    for index in range(DRAWS):
        one = copy.deepcopy(model).eval().requires_grad_(False)
        for name, values in drawn.items():
            one.get_parameter(name).copy_(values[index])
        result = one(**x) if isinstance(x, dict) else one(x.clone())
        outputs.append(getattr(result, "logits", result))
    return torch.stack(outputs)


def seeded(function, *arguments):
    torch.manual_seed(1)
    random.seed(1)
    return function(*arguments)


@pytest.mark.parametrize("name", SHAREABLE | UNSHAREABLE)
def test_outputs_are_those_of_a_pass_for_each_draw(name):
    model, x = Wired((SHAREABLE | UNSHAREABLE)[name]), torch.randn(5, 4)
    rows, given_x = count_rows(model.first), x.clone()
    posterior = mean_field(model, "head")
    found = seeded(posterior.outputs, x, DRAWS)
    assert rows == [5] or name in UNSHAREABLE
    assert torch.equal(found, seeded(pass_by_pass, posterior, model, x))
    assert torch.equal(x, given_x)


OPERATIONS = {
    "head": lambda m, a, b: m.head(a),
    "frozen": lambda m, a, b: m.after(a),
    "sum": lambda m, a, b: a + b,
    "add_": lambda m, a, b: a.add_(b.clone()),
    "tanh_": lambda m, a, b: a.tanh_(),
    "alias": lambda m, a, b: a[:],
    "transposed": lambda m, a, b: a.T,
    "data": lambda m, a, b: a.data,
    "column": lambda m, a, b: (a[:, 1].copy_(b[2].clone()), a)[1],
    "out": lambda m, a, b: torch.mul(b.clone(), 0.5, out=a),
}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, 9), st.integers(0, 9)), max_size=9)
)
def test_any_program_of_views_and_writes(program):
    def wiring(model, x):
        values = [model.features(x), x]
        for name, one, other in [("head", 1, 0), *program]:
            values.append(OPERATIONS[name](model, values[one % len(values)], values[other % len(values)]))
        return torch.cat(values, 1) + model.head.bias[0]

    torch.manual_seed(0)
    model, x = Wired(wiring), torch.randn(4, 4)
    rows, posterior = count_rows(model.first), mean_field(model, "head")
    found = posterior.outputs(x, DRAWS)
    assert rows == [4]
    assert torch.equal(found, pass_by_pass(posterior, model, x))


def test_hooks_that_change_values_or_carry_them_round_the_head():
    model, x, kept = Wired(SHAREABLE["plain"]), torch.randn(5, 4), {}
    model.first.register_forward_hook(lambda part, args, out: kept.update(early=out[:, :4]))
    model.head.register_forward_pre_hook(lambda part, args: args[0] * kept["early"])
    model.head.register_forward_hook(lambda part, args, out: out.sin())
    posterior = mean_field(model, "head")
    assert torch.equal(posterior.outputs(x, DRAWS), pass_by_pass(posterior, model, x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.memory = nn.Linear(4, 4), nn.LSTM(4, 4, batch_first=True)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        padding = torch.arange(x.shape[1]) > torch.arange(len(x))[:, None] + 1
        return self.head(self.body(self.memory(self.first(x))[0], src_key_padding_mask=padding).mean(1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("params", ["head", "body.layers.1", "memory"])
def test_fused_transformer_layers_keep_their_path(params):
    """That path zeroes padded positions, so leaving it would change more than rounding."""
    model, x = Encoder(), torch.randn(3, 6, 4)
    rows, posterior = count_rows(model.first), mean_field(model, params)
    found = posterior.outputs(x, DRAWS)
    assert rows == [3] or params != "head"
    assert torch.equal(found, pass_by_pass(posterior, model, x))


@pytest.mark.parametrize(
    ("kind", "task", "params"),
    [
        ("DistilBert", "SequenceClassification", ["pre_classifier", "classifier"]),
        ("DistilBert", "SequenceClassification", ["distilbert.transformer.layer.1", "classifier"]),
        ("Bert", "TokenClassification", "classifier"),
        ("GPT2", "SequenceClassification", "score"),
        ("GPT2", "LMHeadModel", "lm_head"),  # tied to the embedding
    ],
    ids=["head", "last block", "tokens", "last token", "tied"],
)
def test_transformers(kind, task, params):
    model = models.text_model(kind, task)
    x = models.without_labels(models.padded(models.sentences(5)))
    rows, posterior = count_rows(model.get_input_embeddings()), mean_field(model, params)
    found = posterior.outputs(x, DRAWS)
    assert rows == [5]
    assert torch.equal(found, pass_by_pass(posterior, model, x))


def test_each_batch_runs_once_and_is_gone_before_the_next():
    model, x = models.image_model(), torch.randn(10, 3, 16, 16)
    rows, earlier, alive = count_rows(model.resnet.embedder), [], []

    def watch(part, args, out):
        alive.append(sum(memory() is not None for memory in earlier))
        earlier.append(weakref.ref(out.untyped_storage()))

    model.resnet.encoder.stages[0].layers[0].layer[0].register_forward_hook(watch)
    model.resnet.pooler.register_forward_hook(watch)
    posterior = mean_field(model, "classifier")
    found = posterior.outputs(x, DRAWS, batch_size=4)
    assert (rows, alive) == ([4, 4, 2, 4], [0] * 8)  # the last is the trial of the split
    assert torch.equal(found, torch.cat([pass_by_pass(posterior, model, part) for part in x.split(4)], 1))


def test_a_backbone_of_point_estimates_runs_once():
    model, x = Wired(SHAREABLE["plain"]), torch.randn(5, 4)
    rows = count_rows(model.first)
    posterior = mean_field(model, ["head", {"params": ["first", "body", "after"], "point": True}])
    found = posterior.outputs(x, DRAWS)
    assert rows == [5]
    assert torch.equal(found, pass_by_pass(posterior, model, x))


def test_chains_with_point_estimates_of_their_own_get_a_pass_each():
    model, x = Wired(SHAREABLE["plain"]), torch.randn(8, 4)
    rows, params = count_rows(model.first), ["head", {"params": ["first", "body"], "point": True}]
    options = {"lr": 1e-3, "epochs": 6, "chains": 2, "progress": False}
    posterior = dither.fit(model, (x, x.argmax(1)), likelihood="categorical", params=params, **options)
    rows.clear()
    found = posterior.outputs(x, DRAWS)
    assert rows == [8, 8]
    assert torch.equal(found, pass_by_pass(posterior, model, x))


@pytest.mark.parametrize("drifts_from", [0, 3])
def test_buffers_that_differ_between_draws_are_followed(drifts_from):
    """A frozen BatchNorm in training mode still updates its statistics."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    x, expected = torch.randn(8, 4), []
    optimizer = dither.SGLD(model, num_data=8, lr=0.01, burn_in=0, thin=1, params="2")
    for step in range(DRAWS):
        optimizer.zero_grad()
        model.train(step >= drifts_from)(x).square().mean().backward()
        optimizer.step()
        expected.append(model.eval()(x).detach())
    assert torch.equal(optimizer.posterior().outputs(x), torch.stack(expected))
