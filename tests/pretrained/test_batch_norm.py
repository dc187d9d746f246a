"""Each draw is normalised by its own statistics. The reference is a training-mode pass over all the rows."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from pretrained import models
from torch import nn
from torch.utils import data as td

import dither
from dither._posterior._posterior import parts_of, rebuilt
from dither.errors import DitherWarning, InputError

ROWS, DRAWS = 100, 8
FIT = {"likelihood": "categorical", "progress": False, "seed": 0}


@pytest.fixture
def x():
    return torch.randn(ROWS, 3) + 2


def network(**settings):
    first, second = nn.BatchNorm1d(6, **settings), nn.BatchNorm1d(6, affine=False)
    return nn.Sequential(nn.Linear(3, 6), first, nn.Tanh(), nn.Linear(6, 6), second, nn.Linear(6, 3))


@torch.no_grad()
def reference(posterior, model, x, seed=0):
    """torch's own `update_bn`, for each draw."""
    drawn, outputs = posterior.sample(DRAWS, seed=seed), []
    for index in range(DRAWS):
        one = copy.deepcopy(model)
        one.load_state_dict({name: values[index] for name, values in drawn.items()}, strict=False)
        torch.optim.swa_utils.update_bn([x], one)
        outputs.append(one.eval()(x))
    return torch.stack(outputs)


def assert_normalised(posterior, model, x, seed=0):
    expected = reference(posterior, model, x, seed)
    torch.testing.assert_close(posterior.outputs(x, DRAWS, seed=seed), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    "options", [{"method": "bbb", "init_std": 0.3}, {"method": "sghmc", "lr": 0.01}], ids=["bbb", "sghmc"]
)
def test_fit_gives_each_draw_its_statistics_and_saves_them(x, options, momentum, tmp_path):
    model = network(momentum=momentum)
    posterior = dither.fit(model, (x, x.argmax(1)), epochs=20, chains=2, **FIT | options)
    posterior.save(tmp_path / "file")
    for one, seed in ((posterior, 0), (dither.load(tmp_path / "file", model), 5)):
        assert_normalised(one, model, x, seed)


def test_a_head_on_stored_features_gets_them_too(x):
    model = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 3), nn.Tanh(), network())
    posterior = dither.fit(model, (x, x.argmax(1)), method="bbb", epochs=5, init_std=0.3, params="4", **FIT)
    assert posterior.settings["stored_features"]
    assert_normalised(posterior, model, x)


def trained(model, x, forward=None, steps=3, **options):
    optimizer = dither.BayesByBackprop(model, num_data=ROWS, init_std=0.3, seed=0, **options)
    forward = model if forward is None else forward
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(forward(x.clone()), x.argmax(1)).backward()
        optimizer.step()
    return optimizer


def own_loop(model, x):
    """From an optimizer that has only loaded the run's state, and so has seen no inputs."""
    state = trained(model, x, steps=50).state_dict()
    (optimizer := dither.BayesByBackprop(model, num_data=ROWS)).load_state_dict(state)
    return optimizer.posterior("categorical")


class Wrapper(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.net, self.scale = network(), scale

    def forward(self, rows):
        return self.net[2:](self.net[:2](rows * self.scale))


CALLS = {
    "the model": lambda model: model,
    "by keyword": lambda model: lambda x: model(rows=x),
    "a part": lambda model: model.net,
    "forward": lambda model: model.forward,
    "overwriting its input": lambda model: lambda x: (model.net(x) + 0, x.data.zero_())[0],
    "after a look": lambda model: lambda x: (model(x + 9).sum().item(), model(x))[1],
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


@pytest.mark.filterwarnings("error::dither.errors.DitherWarning")
@pytest.mark.parametrize("call", CALLS)
def test_ones_own_loop_gives_each_draw_its_statistics(x, call):
    torch.compiler.reset()
    optimizer = trained(model := Wrapper(), x, CALLS[call](model))
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    posterior = optimizer.posterior()
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert_normalised(posterior, model, x)


def test_so_does_a_whole_compiled_graph(x):
    torch.compiler.reset()
    optimizer = dither.BayesByBackprop(model := network(), num_data=ROWS, init_std=0.3)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        with optimizer.sampled():
            compiled(x).square().mean().backward()
        optimizer.step()
    assert_normalised(optimizer.posterior(), model, x)


def test_a_call_that_the_whole_model_would_not_repeat_is_not_trusted(x):
    model = Wrapper(scale=3.0)
    with pytest.warns(DitherWarning, match="update_batch_norm"):
        trained(model, x, model.forward).posterior().outputs(x)


def test_only_layers_that_the_draw_reaches_in_training_mode_are_measured(x):
    layers = [nn.BatchNorm1d(3) for _ in range(4)]
    model = nn.Sequential(layers[0], nn.Linear(3, 3), *layers[1:])
    layers[3].eval()
    posterior = trained(model, x, params=["1", "3", "4"]).posterior()
    assert {name.split(".")[1] for name in parts_of(posterior).chains[0].statistics[0]} == {"2", "3"}


def test_synchronised_layers_are_measured_without_other_ranks(x):
    posterior = own_loop(model := network(), x)
    own = parts_of(posterior).network
    own.module = nn.SyncBatchNorm.convert_sync_batchnorm(own.module)
    with mock.patch.object(nn.SyncBatchNorm, "forward", side_effect=AssertionError):
        updated = posterior.update_batch_norm(x)
    assert_normalised(updated, model, x)


def test_few_rows_are_held_and_none_is_saved(x, tmp_path):
    optimizer = trained(network(), x, steps=8)
    assert len(optimizer.method.swap.calls._batches) == 6
    (posterior := optimizer.posterior()).save(tmp_path / "file")
    saved = [pickle.dumps(one) for one in (posterior, optimizer, optimizer.state_dict())]
    assert x[0].numpy().tobytes() in pickle.dumps(x)
    assert not any(x[0].numpy().tobytes() in one for one in (*saved, (tmp_path / "file").read_bytes()))


def test_without_inputs_shared_statistics_are_wrong_and_it_says_so(x, recwarn):
    shared = own_loop(model := network(), x)
    with pytest.warns(DitherWarning, match="update_batch_norm"):
        error = shared.outputs(x, DRAWS) - reference(shared, model, x)
    assert error.std() > 0.1
    state = torch.get_rng_state()
    updated = shared.update_batch_norm(x)
    assert torch.equal(state, torch.get_rng_state())
    assert_normalised(updated, model, x)
    assert not recwarn
    assert not torch.equal(updated.outputs(x, 1, seed=0), updated.outputs(x, 1, seed=1))
    torch.testing.assert_close(updated.std, shared.std)


def test_small_batches_of_sorted_rows_give_nearly_the_same(x):
    """Unmixed, each batch would have a quarter of the variance or less."""
    x = x[:, :1].sort(0).values.expand(-1, 3)
    posterior = own_loop(model := network(), x).update_batch_norm(x, batch_size=25)
    expected = reference(posterior, model, x)
    assert (posterior.outputs(x, DRAWS) - expected).std() < 0.1 * expected.std()


def test_a_loader_serves_and_one_row_does_not(x):
    posterior = own_loop(model := network(), x)
    loader = td.DataLoader(td.TensorDataset(x, x.argmax(1)), ROWS, shuffle=True)
    assert_normalised(posterior.update_batch_norm(loader), model, x)
    with pytest.raises(InputError, match="at least 2 rows"):
        posterior.update_batch_norm(x[:1])


def test_pruning_needs_new_statistics(x):
    model, data = network(), (x, x.argmax(1))
    posterior = dither.fit(model, data, method="bbb", epochs=5, init_std=0.1, **FIT)
    with pytest.warns(DitherWarning, match="update_batch_norm"):
        posterior.prune(0.3).outputs(x)
    assert_normalised(posterior.prune(0.3).update_batch_norm(x), model, x)
    assert_normalised(posterior.prune(tolerance=100.0, validation=data), model, x)


@pytest.mark.parametrize("own", [False, True], ids=["fit", "own loop"])
def test_frozen_statistics_are_kept_once_and_unchanged(own, tmp_path):
    model, x, y = models.image_model(), torch.randn(6, 3, 16, 16), torch.arange(6) % 3
    settings = {"params": "classifier", "lr": 0.01, "burn_in": 0, "thin": 1}

    def size(draws):
        if own:
            optimizer = dither.SGLD(model, num_data=6, **settings)
            for _ in range(draws):
                optimizer.zero_grad()
                model(x, labels=y).loss.backward()
                optimizer.step()
        posterior = (
            optimizer.posterior() if own else dither.fit(model, (x, y), epochs=draws, **FIT | settings)
        )
        model.load_state_dict(
            {name: value[-1] for name, value in posterior.sample(None).items()}, strict=False
        )
        assert torch.equal(posterior.outputs(x, None)[-1], model(x).logits)
        rebuilt(posterior, record={"settings": {}}).save(tmp_path / "file")
        return (tmp_path / "file").stat().st_size

    # A draw is 27 numbers, and two tensors' entries in the header. The model has 21 buffers.
    assert (size(12) - size(2)) / 10 < 27 * 4 + 2 * 250
