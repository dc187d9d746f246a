import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions, nn

import dither
from dither.errors import InputError, StateError

each_method = pytest.mark.parametrize("method", ["map", "bbb", "sgld"])


@pytest.fixture
def x():
    return torch.randn(11, 3)


@pytest.fixture
def y():
    return torch.randn(11)


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 1))


class TwoInputs(nn.Linear):
    def forward(self, left, right, gain=1.0):
        right = right["values"] if isinstance(right, dict) else right
        return super().forward(left - right) * gain


class Squeezed(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


@each_method
def test_later_training_does_not_change_a_posterior(train, x, y, method):
    model = network()
    optimizer = train(model, x, y, method)
    early, untouched = optimizer.posterior(), optimizer.posterior()
    before = early.predict(x)
    for _ in range(3):
        optimizer.zero_grad()
        optimizer.likelihood.nll(model(x), y).backward()
        optimizer.step()
    assert torch.equal(untouched.predict(x).std, before.std)
    assert torch.equal(untouched.outputs(x), before.outputs)
    assert not torch.equal(optimizer.posterior().predict(x).mean, before.mean)


@each_method
def test_editing_what_a_posterior_returns_does_not_change_it(train, x, y, method):
    posterior = train(network(), x, y, method).posterior()
    before = copy.deepcopy((posterior.mean, posterior.std, posterior.outputs(x)))
    for values in (posterior.mean, posterior.std, posterior.sample()):
        values["0.weight"].add_(1)
    torch.testing.assert_close((posterior.mean, posterior.std, posterior.outputs(x)), before, rtol=0, atol=0)


@each_method
def test_prediction_changes_no_weight_buffer_mode_or_generator(train, x, y, method):
    model = network()
    optimizer = train(
        model, x, y, method, **({"family": distributions.StudentT(5.0)} if method == "bbb" else {})
    )
    model[3].eval()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    p = optimizer.posterior().predict(x)
    assert not p.mean.requires_grad
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [part.training for part in model] == [True, True, True, False, True]
    assert torch.equal(torch.get_rng_state(), generator)


@each_method
@pytest.mark.parametrize("batch_size", [1, 5, 11])
def test_batches_and_neighbours_change_nothing(train, x, y, method, batch_size):
    posterior = train(network(), x, y, method).posterior()
    whole = posterior.outputs(x, 4, batch_size=None)
    torch.testing.assert_close(posterior.outputs(x, 4, batch_size=batch_size), whole)
    torch.testing.assert_close(posterior.outputs(x[3:4], 4), whole[:, 3:4])


@pytest.mark.parametrize("width", [1, 2])
def test_a_model_that_squeezes_its_outputs_keeps_its_rows(train, x, width):
    posterior = train(Squeezed(3, width), x, torch.randn(11, width)).posterior()
    whole = posterior.predict(x).mean
    torch.testing.assert_close(posterior.predict(x, batch_size=5).mean, whole)
    torch.testing.assert_close(posterior.predict(x[:1]).mean, whole[:1])


def test_a_model_that_writes_to_its_input_sees_the_same_one_in_each_draw(train, x, y):
    model = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(3, 1))
    posterior, given = train(model, x.clone(), y).posterior(), x.clone()
    drawn = posterior.sample()
    expected = nn.functional.leaky_relu(x, 0.5) @ drawn["1.weight"].mT + drawn["1.bias"][:, None]
    torch.testing.assert_close(posterior.outputs(given), expected)
    assert torch.equal(given, x)


def test_each_draw_keeps_its_batchnorm_buffers(x, y):
    model, expected = network(), []
    optimizer = dither.SGLD(model, num_data=11, lr=0.01, burn_in=0, thin=1, prior=dither.priors.Normal(1.0))
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.mse_loss(model.train()(x)[:, 0], y).backward()
        optimizer.step()
        expected.append(model.eval()(x).detach())
    posterior, expected = optimizer.posterior(), torch.stack(expected)
    torch.testing.assert_close(posterior.outputs(x, draws=100), expected)
    torch.testing.assert_close(posterior.outputs(x, draws=2), expected[[1, 4]])
    assert posterior.num_draws == 5


@each_method
def test_frozen_weights_are_shared_and_a_change_is_noticed(train, x, y, method):
    model = network()
    posterior = train(model, x, y, method, params="4").posterior()
    before, weight = posterior.outputs(x), model[0].weight.detach().clone()
    assert set(posterior.mean) == set(posterior.std) == {"4.weight", "4.bias"}
    with torch.no_grad():
        model[0].weight.add_(1)
        with pytest.raises(StateError, match="frozen weights have changed"):
            posterior.outputs(x)
        model[0].weight.copy_(weight)
    assert torch.equal(posterior.outputs(x), before)


def test_mean_and_std_weigh_draws_by_their_step_size(train, x, y):
    decay = dither.schedules.Polynomial(0.02)
    posterior = train(nn.Linear(3, 1), x, y, lr=decay).posterior()
    shares = torch.tensor([decay(step) for step in range(6)]) / sum(map(decay, range(6)))
    drawn = posterior.sample(None)["weight"][:, 0]
    torch.testing.assert_close(posterior.draw_weights(None).float(), shares)
    torch.testing.assert_close(posterior.mean["weight"][0], shares @ drawn)
    torch.testing.assert_close(posterior.std["weight"][0], (shares @ (drawn - shares @ drawn) ** 2).sqrt())


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        ("normal", stats.norm()),
        ("laplace", stats.laplace(scale=0.5**0.5)),
        (distributions.Uniform(2.0, 3.0), stats.uniform(-(3**0.5), 2 * 3**0.5)),
    ],
)
def test_mean_field_draws_have_the_familys_shape(train, x, family, reference):
    posterior = train(nn.Linear(3, 50), x, torch.randn(11, 50), "bbb", family=family).posterior()
    drawn = posterior.sample(60, seed=3)
    noise = (drawn["weight"] - posterior.mean["weight"]) / posterior.std["weight"]
    assert stats.kstest(noise.flatten(), reference.cdf).pvalue > 1e-4
    torch.testing.assert_close(
        posterior.outputs(x, 60, seed=3), x @ drawn["weight"].mT + drawn["bias"][:, None]
    )
    assert not torch.equal(posterior.sample(60, seed=4)["weight"], drawn["weight"])
    assert posterior.num_draws is None


def test_inputs_may_be_tuples_dicts_arrays_or_lists(train, x, y):
    other = torch.randn(11, 3)
    posterior = train(TwoInputs(3, 1), (x, other), y).posterior()
    expected = posterior.outputs((x, other))
    for form in (
        [x, other],
        (x.double().numpy(), np.asfortranarray(other.numpy())),
        {"right": other, "left": x},
        {"left": x, "right": other, "gain": 1},
        (x, other, torch.ones(1)),
        (x, {"values": other.numpy()}),
    ):
        torch.testing.assert_close(posterior.outputs(form, batch_size=4), expected)


def test_one_input_may_be_nested_lists_a_reversed_array_or_a_mixed_table(train, x, y):
    posterior = train(nn.Linear(3, 1), x, y).posterior()
    torch.testing.assert_close(posterior.outputs(x.tolist()), posterior.outputs(x))
    torch.testing.assert_close(posterior.outputs(x.numpy()[::-1]), posterior.outputs(x.flip(0)))
    mixed = np.array([[0.5, True, 2]], dtype=object)
    assert torch.equal(posterior.outputs(mixed), posterior.outputs([[0.5, 1, 2]]))


@each_method
def test_no_rows_give_no_predictions(train, x, y, method):
    p = train(nn.Linear(3, 1), x, y, method).posterior().predict(x[:0])
    assert p.mean.shape == p.quantile(0.5).shape == (0, 1)
    with pytest.raises(InputError, match="no rows"):
        dither.metrics.crps(p, y[:0])


@each_method
def test_prediction_works_in_and_after_inference_mode(train, x, y, method):
    optimizer = train(network(), x, y, method, params="4")
    expected, posterior = optimizer.posterior().predict(x).std, optimizer.posterior()
    with torch.inference_mode():
        assert torch.equal(posterior.predict(x).std, expected)
        taken_inside = optimizer.posterior()
    assert torch.equal(posterior.predict(x).std, expected)
    assert torch.equal(taken_inside.predict(x).std, expected)


@each_method
def test_copies_and_threads_predict_the_same(train, x, y, method):
    posterior = train(network(), x, y, method).posterior()
    twins = [copy.deepcopy(posterior), pickle.loads(pickle.dumps(posterior)), *[posterior] * 6]
    expected = posterior.outputs(x)
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(outputs, expected) for outputs in pool.map(lambda one: one.outputs(x), twins))


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        (torch.zeros(2, 5), {}, r"failed on inputs of shape x \(2, 5\)"),
        ([[0, 0, 0], [0, np.nan, 0]], {}, "x has NaN in row 1"),
        ([[0, 0, 0], [0, 0]], {}, "array of numbers"),
        ("a sentence", {}, "array of numbers"),
        (1.0, {}, "one row for each input"),
        (torch.zeros(2, 3), {"draws": 0}, "draws must be at least 1"),
        (torch.zeros(2, 3), {"batch_size": 0}, "batch_size must be at least 1"),
        (torch.zeros(2, 3), {"seed": 0.5}, "seed must be a whole number"),
    ],
)
def test_bad_input_is_named(train, x, y, given, options, words):
    with pytest.raises(InputError, match=words):
        train(nn.Linear(3, 1), x, y).posterior().predict(given, **options)


def test_outputs_without_rows_are_not_batched(train, x):
    posterior = train(nn.Sequential(nn.Linear(3, 2), nn.Flatten(0)), x, torch.randn(22)).posterior()
    assert posterior.outputs(x, batch_size=4).shape == (6, 22)
    torch.testing.assert_close(posterior.outputs(torch.utils.data.DataLoader(x, 4)), posterior.outputs(x))
