"""The compact network against the original one with zeros in it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from optim.architectures import ARCHITECTURES
from pruning.posteriors import KINDS, masked_outputs, mean_field, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from dither._kernels.fused._sparse import sparse_linear
from dither._model._arguments import Arguments
from dither._posterior._posterior import parts_of
from dither.errors import InputError, StateError

ACTIVATIONS = [
    nn.ReLU,
    nn.Tanh,
    nn.Sigmoid,
    nn.GELU,
    nn.Softplus,
    nn.Identity,
    lambda: nn.ELU(0.5, inplace=True),
]


def assert_equals_masked(pruned, model, x):
    torch.testing.assert_close(pruned.outputs(x, 3), masked_outputs(pruned, model, x, 3))


def runs_compact(pruned, x):
    return pruned._runner.runnable(Arguments.of(x), 1, 0)[0] is not parts_of(pruned).network


def flops(call):
    call()  # the first call also tries the compact network
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def layers_of(pruned):
    return pruned._runner._compact.network.module.stack.layers


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    widths=st.lists(st.integers(1, 12), min_size=2, max_size=5),
    activation=st.sampled_from(ACTIVATIONS),
    bias=st.booleans(),
    kind=st.sampled_from(list(KINDS)),
    fraction=st.floats(0.3, 0.999),
    rows=st.integers(0, 5),
)
def test_any_dense_stack(widths, activation, bias, kind, fraction, rows):
    torch.manual_seed(0)
    model = mlp(*widths, activation=activation, bias=bias)
    pruned = KINDS[kind](model).prune(fraction)
    assert runs_compact(pruned, torch.randn(2, widths[0])) or not pruned.pruned_fraction
    assert_equals_masked(pruned, model, torch.randn(rows, widths[0]))


@pytest.mark.parametrize("rows", [0, 1, 3, 64, 130, 1100])
def test_large_layers_use_sparse_products(rows):
    model = mlp(200, 300, 250, 20, activation=nn.Sigmoid)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    pruned = mean_field(model).prune(0.9)
    assert [layer.is_sparse for layer in layers_of(pruned)] == [True, True, False]
    assert runs_compact(pruned, torch.randn(2, 200))
    assert_equals_masked(pruned, model, torch.randn(rows, 200))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(0, 200), st.integers(1, 40), st.integers(1, 20), st.sampled_from(["rows", "columns", "gaps"])
)
def test_the_sparse_product(rows, inputs, outputs, layout):
    torch.manual_seed(rows)
    x = {
        "rows": torch.randn(rows, inputs),
        "columns": torch.randn(inputs, rows).T,
        "gaps": torch.randn(2 * rows, 3 * inputs)[::2, 1::3],
    }[layout]
    weight, bias = torch.randn(outputs, inputs) * (torch.rand(outputs, inputs) < 0.3), torch.randn(outputs)
    units, columns = (index.contiguous() for index in weight.nonzero().unbind(1))
    starts = torch.searchsorted(units, torch.arange(outputs + 1))
    result = sparse_linear(x, starts, columns, weight[units, columns], bias)
    torch.testing.assert_close(result, F.linear(x, weight, bias))


def test_units_without_inputs_or_outputs_are_removed():
    model = mlp(4, 6, 5, 2, activation=nn.Sigmoid)
    with torch.no_grad():
        model[0].weight[:2] = 0  # two constant units, whose biases still count
        model[0].weight[:, 3] = 0
        model[2].weight[0, 2:] = 0  # fed by constants alone, so constant too
        model[2].weight[1:4, 5] = 0  # feeds only the unit that follows
        model[4].weight[:, 4] = 0  # no outputs
    zeros = sum(int((parameter == 0).sum()) for parameter in model.parameters())
    pruned, x = mean_field(model).prune(zeros / 77), torch.randn(10, 4)
    assert_equals_masked(pruned, model, x)
    assert [layer.shape for layer in layers_of(pruned)] == [(3, 3), (3, 3), (2, 3)]
    assert flops(lambda: pruned.outputs(x, 1)) == 2 * 10 * (9 + 9 + 6)


class Own(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.second, self.drop = nn.Linear(6, 6), nn.Linear(6, 6), nn.Dropout()
        self.register_buffer("shift", torch.randn(6))
        self.run = forward

    def forward(self, x, scale=None):
        return self.run(self, x.view(x.size(0), -1) - self.shift) * (1 if scale is None else scale)


def scales_a_view(m, x):
    outputs = m.second(m.first(x))
    view = outputs[:, 3:]
    view *= 10
    return outputs


def shifts_an_alias(m, x):
    skip = x
    x -= 1
    return m.second(m.first(x)) + skip


def casts_itself(m, x):
    with torch.autocast("cpu"):
        return m.second(m.first(x)).float()


FORWARDS = {
    "plain": (True, lambda m, x: F.log_softmax(m.second(m.drop(F.leaky_relu(m.first(x), 0.3))), dim=1)),
    "methods": (True, lambda m, x: m.second(m.first(x).relu_().tanh()).view(-1, 2, 3)),
    "skip_over_all": (True, lambda m, x: x + m.second(torch.relu(m.first(x)))),
    "skip_inside": (False, lambda m, x: m.second(x + torch.relu(m.first(x)))),
    "reused_features": (False, lambda m, x: (h := m.first(x)) + m.second(h)),
    "side_by_side": (False, lambda m, x: m.first(x) * m.second(x)),
    "mixing_units": (False, lambda m, x: m.second(m.first(x).softmax(1))),
    "called_twice": (False, lambda m, x: m.second(m.first(m.first(x)))),
    "weight_used_again": (False, lambda m, x: m.second(m.first(x)) @ m.first.weight),
    "weight_computed": (False, lambda m, x: m.second(F.linear(x, 2 * m.first.weight, m.first.bias))),
    "buffer_used_twice": (True, lambda m, x: m.second(m.first(x)) + m.shift),
    "looks_at_data": (False, lambda m, x: m.second(m.first(x if x.sum() > 0 else -x))),
    "unused_layer": (False, lambda m, x: m.first(x)),
    # These can be recorded, but the record is wrong.
    "scales_a_view": (False, scales_a_view),
    "shifts_an_alias": (False, shifts_an_alias),
    "casts_itself": (False, casts_itself),
    "asks_for_the_type": (False, lambda m, x: m.second(m.first(x / 255 if torch.is_tensor(x) else x))),
    "reads_a_weight": (False, lambda m, x: m.second(m.first(x)) / m.first.weight.norm().item()),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_module_with_its_own_forward(name):
    is_a_stack, forward = FORWARDS[name]
    model, x = Own(forward), torch.randn(5, 2, 3)
    pruned = mean_field(model).prune(0.6)
    assert runs_compact(pruned, x) == is_a_stack
    assert_equals_masked(pruned, model, x)
    torch.testing.assert_close(pruned.outputs((x, 2), 3), 2 * pruned.outputs(x, 3))


@pytest.mark.filterwarnings("ignore:The model has half-precision")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_other_architectures(architecture, kind):
    model, x = ARCHITECTURES[architecture]()
    pruned = KINDS[kind](model).prune(0.7)
    assert pruned.pruned_fraction == pytest.approx(0.7, abs=0.01)
    rounding = {"atol": 0.02, "rtol": 0.02} if architecture == "bfloat16" else {}  # 8 bits
    torch.testing.assert_close(pruned.outputs(x, 3), masked_outputs(pruned, model, x, 3), **rounding)


def test_a_hook_is_not_lost():
    model = mlp(3, 4, 2)
    model[0].register_forward_hook(lambda module, inputs, output: output + 1)
    assert_equals_masked(mean_field(model).prune(0.5), model, torch.randn(4, 3))


@pytest.mark.parametrize("kind", KINDS)
def test_a_stack_with_frozen_and_point_layers_on_sequences(kind):
    model, x = mlp(3, 8, 8, 8, 2), torch.randn(4, 5, 3)
    pruned = KINDS[kind](model, params=[{"params": "2", "point": True}, {"params": ["4", "6.weight"]}]).prune(
        0.8
    )
    assert runs_compact(pruned, x)
    assert_equals_masked(pruned, model, x)


def test_a_first_input_of_zeros_does_not_hide_a_wrong_record():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x / 255 if isinstance(x, torch.Tensor) else x)

    model = Scaled(6, 4)
    pruned = mean_field(model).prune(0.5)
    pruned.outputs(torch.zeros(1, 6))
    assert_equals_masked(pruned, model, torch.randn(3, 6))


@pytest.fixture
def large():
    model = mlp(200, 300, 250, 30)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    return model


def test_it_takes_and_refuses_the_inputs_that_the_whole_network_does(large):
    pruned, x = mean_field(large).prune(0.9), torch.randn(9, 200)
    generator = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert pruned.outputs(x, 2).dtype is torch.bfloat16
    assert runs_compact(pruned, x) and torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(pruned.outputs(x.to_sparse(), 2), pruned.outputs(x, 2))
    for integers in (x.long(), DataLoader([[x], [x.long()]], batch_size=None)):
        with pytest.raises(InputError, match=r"failed on inputs of shape x \(9, 200\) torch.int64"):
            pruned.outputs(integers)


def test_batches_from_a_loader_run_through_the_compact_network(large):
    pruned, x = mean_field(large).prune(0.9), torch.randn(70, 200)
    loader = DataLoader(TensorDataset(x, torch.zeros(70)), batch_size=32)
    torch.testing.assert_close(pruned.outputs(loader, 3), masked_outputs(pruned, large, x, 3))
    assert flops(lambda: pruned.outputs(loader, 3)) == flops(lambda: pruned.outputs(x, 3))


def test_frozen_layers_run_once_for_all_draws_even_before_a_sparse_product(large):
    pruned, x = mean_field(large, params=["2", "4"]).prune(0.9), torch.randn(9, 200)
    assert [layer.is_sparse for layer in layers_of(pruned)] == [False, True, False]
    assert_equals_masked(pruned, large, x)
    first, _, last = (2 * 9 * layer.shape[0] * layer.shape[1] for layer in layers_of(pruned))
    assert flops(lambda: pruned.outputs(x, 5)) == first + 5 * last


def test_a_change_of_frozen_weights_is_noticed_before_the_first_prediction_too():
    model = mlp(3, 8, 2)
    pruned = mean_field(model, params="2").prune(0.5)
    with torch.no_grad():
        model[0].weight.add_(1)
    with pytest.raises(StateError, match="frozen weights have changed"):
        pruned.outputs(torch.randn(2, 3))


@pytest.mark.parametrize("width", [2, 4, 6])
def test_inputs_of_the_wrong_width_are_refused(width):
    pruned = mean_field(mlp(3, 8, 2)).prune(0.9)
    with pytest.raises(InputError, match="shapes cannot be multiplied"):
        pruned.outputs(torch.randn(6, width))
    assert runs_compact(pruned, torch.randn(6, 3))
    with pytest.raises(InputError, match="takes 3 inputs"):
        pruned.outputs(torch.randn(6, width))
