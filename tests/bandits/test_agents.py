"""What every agent promises: input, files, and leaving the caller's things alone."""

import copy
import functools
import pickle
from decimal import Decimal

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn

import dither
from dither._archive import _container
from dither.bandits import EpsilonGreedyAgent, GreedyAgent, LinearThompsonAgent, ThompsonAgent, play
from dither.errors import FileError, InputError

QUICK = {"steps": 3, "batch_size": 8, "warm_up": 4, "buffer_size": 16}
AGENTS = {
    "sghmc": functools.partial(ThompsonAgent, **QUICK),
    "sgld": functools.partial(
        ThompsonAgent, method="sgld", train_every=3, draws=2, prior=dither.priors.Hierarchical(), **QUICK
    ),
    "bbb": functools.partial(ThompsonAgent, method="bbb", prior=dither.priors.ScaleMixture(), **QUICK),
    "greedy": functools.partial(GreedyAgent, **QUICK),
    "epsilon": functools.partial(EpsilonGreedyAgent, epsilon=0.3, **QUICK),
    "linear": LinearThompsonAgent,
}
every_agent = pytest.mark.parametrize("name", AGENTS)
every_method = pytest.mark.parametrize("method", ["sghmc", "sgld", "bbb", "map"])
X = [0.5, -1.0, 2.0]


def own_module():
    """It needs the general path, has buffers, draws on torch's generator and writes to its input."""
    layers = nn.LeakyReLU(0.5, inplace=True), nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(8, 4))


def go_on(agent, steps=12, seed=0):
    """All that can be seen of the agent over some more steps."""
    rng = np.random.default_rng(seed)
    actions = play(agent, rng.normal(size=(steps, 3)), rng.normal(size=(steps, 4))).actions
    return actions.tolist(), agent.sample_rewards(X, 2).tolist(), agent.num_data


def started(name, **keywords):
    agent = AGENTS[name](3, 4, seed=0, **keywords)
    go_on(agent, 20, seed=1)
    return agent


@every_agent
@pytest.mark.parametrize("steps", [0, 20])
def test_a_loaded_agent_goes_on_exactly(name, steps, tmp_path):
    agent = started(name) if steps else AGENTS[name](3, 4)
    agent.act(X)
    agent.save(tmp_path / "agent")
    loaded = dither.load(tmp_path / "agent")
    assert type(loaded) is type(agent)
    assert go_on(loaded) == go_on(agent)


@every_method
def test_any_module_resumes_exactly_and_nothing_of_the_callers_changes(method, tmp_path):
    model, other = own_module(), own_module()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    agent = ThompsonAgent(3, 4, model=model, method=method, seed=0, **QUICK)
    go_on(agent, 8)
    agent.save(tmp_path / "agent")
    assert not agent.compiled
    assert go_on(dither.load(tmp_path / "agent", other), 4) == go_on(agent, 4)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(tensor.grad is None for tensor in model.parameters())


@every_agent
def test_the_seed_alone_decides_and_the_global_generator_is_untouched(name):
    generator = torch.get_rng_state()
    first = go_on(AGENTS[name](3, 4, seed=1))
    assert torch.equal(torch.get_rng_state(), generator)
    torch.manual_seed(5)
    assert go_on(AGENTS[name](3, 4, seed=1)) == first != go_on(AGENTS[name](3, 4, seed=2))


@every_agent
def test_copies_are_independent_and_looking_changes_nothing(name):
    agent = started(name)
    twin, thawed = copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))
    assert agent.sample_rewards([X] * 5, 3).shape == (3, 5, 4)
    assert go_on(twin) == go_on(agent) == go_on(thawed)


@pytest.mark.parametrize("name", ["sghmc", "bbb", "linear"])
def test_bad_input_is_named_and_changes_nothing(name):
    agent, nan = started(name), float("nan")
    twin = copy.deepcopy(agent)
    for call, arguments, message in [
        (agent.act, ([1.0, 2.0],), "length 3.*length 2"),
        (agent.act, (1.0,), r"length 3.*shape \(\)"),
        (agent.act, ([X, X],), "one context, got 2"),
        (agent.act, ([1, nan, 3],), "finite, got nan at index 1"),
        (agent.act, ([1, 1e39, 3],), "within"),
        (agent.act, (["a", "b", "c"],), "numbers"),
        (agent.act, (X, []), "no action"),
        (agent.act, (X, [False] * 4), "no action"),
        (agent.act, (X, [True, False]), "each of the 4"),
        (agent.act, (X, [1, 4]), "Unknown action 4"),
        (agent.act, (X, [0, 0, 1, 1]), "a mask or a list"),
        (agent.act, (X, np.ones(4)), "a mask or a list"),
        (agent.update, ([X, X], [0, 1], np.ma.masked_equal([1, -999], -999)), "reward has masked entries"),
        (agent.update, ([X, X], [0, 1], [1.0, None]), "got None at index 1"),
        (agent.update, (X, 0, 10**400), "finite"),
        (agent.update, (X, 0, Decimal("NaN")), "finite"),
        (agent.update, ([1.0], 0, 1.0), "length 3"),
        (agent.update, (X, 4, 1.0), "Unknown action 4.*0 to 3"),
        (agent.update, (X, -1, 1.0), "Unknown action -1"),
        (agent.update, (X, 1.5, 1.0), "Unknown action 1.5"),
        (agent.update, (X, "eat", 1.0), "numbers, got 'eat'"),
        (agent.update, (X, 0, None), "numbers, got None"),
        (agent.update, (X, 0, float("inf")), "reward must be finite, got inf"),
        (agent.update, ([X, X], [0, 1], [1.0, nan]), "got nan at index 1"),
        (agent.update, ([X, X], [0, 1], [1.0]), "one reward"),
        (agent.update, ([X, X], 0, [1.0, 2.0]), "one action"),
        (agent.update, ([X, [1.0]], [0, 1], [1.0, 2.0]), "rows of one length"),
        (agent.sample_rewards, (X, 0), "draws"),
    ]:
        with pytest.raises(InputError, match=message):
            call(*arguments)
    agent.update([], [], [])
    assert go_on(agent) == go_on(twin)


@pytest.mark.parametrize("convert", [np.array, lambda x: torch.tensor(x).float().requires_grad_(), copy.copy])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_lists_arrays_and_tensors_serve_alike_in_any_grad_mode(convert, mode):
    plain = AGENTS["sghmc"](3, 4, seed=0)
    plain.update([X, X[::-1]] * 3, [0, 1] * 3, [1, 0.5] * 3)
    wanted = plain.act(X), go_on(plain, 2)
    with mode():
        agent = AGENTS["sghmc"](3, 4, seed=0)
        agent.update(convert([X, X[::-1]] * 3), convert([0, 1] * 3), convert([1, 0.5] * 3))
        action = agent.act(convert(X))
    assert type(action) is int
    assert (action, go_on(agent, 2)) == wanted


@pytest.mark.parametrize(
    ("contexts", "rewards"),
    [
        (sparse.csr_matrix([X, X[::-1]]), [Decimal("1.5"), Decimal(2)]),
        (list(torch.tensor([X, X[::-1]], requires_grad=True)), list(torch.tensor([1.5, 2]).bfloat16())),
        (np.ma.array([X, X[::-1]], mask=False), np.array([1.5, 2], object)),
    ],
    ids=["sparse and decimals", "lists of tensors", "nothing masked"],
)
def test_what_encoders_and_databases_return_is_read(contexts, rewards):
    agent, plain = LinearThompsonAgent(3, 4, seed=0), LinearThompsonAgent(3, 4, seed=0)
    agent.update(contexts, [0, 1], rewards)
    plain.update([X, X[::-1]], [0, 1], [1.5, 2])
    assert agent.act(contexts[0]) == plain.act(X)
    assert go_on(agent) == go_on(plain)


@every_agent
def test_only_available_actions_are_chosen(name):
    for agent in (AGENTS[name](3, 4, seed=0), started(name)):
        for offer in ([3, 1], {1, 3}, range(1, 4, 2), torch.tensor([False, True, False, True])):
            assert {agent.act(X, offer) for _ in range(3)} <= {1, 3}
        assert agent.act(X, available=[2]) == agent.act(X, filter(None, [0, 2])) == 2


def test_of_two_actions_both_may_be_listed_in_any_order():
    agent = LinearThompsonAgent(3, 2, seed=0)
    for offer in ([0, 1], [1, 0]):
        assert {agent.act(X, offer) for _ in range(30)} == {0, 1}


def test_load_says_what_it_needs(tmp_path):
    own, given = tmp_path / "own", tmp_path / "given"
    ThompsonAgent(3, 4).save(own)
    ThompsonAgent(3, 4, model=nn.Linear(3, 4)).save(given)
    with pytest.raises(InputError, match="needs no module"):
        dither.load(own, nn.Linear(3, 4))
    with pytest.raises(InputError, match="on_disk"):
        dither.load(own, on_disk=True)
    with pytest.raises(InputError, match=r"load\(path, model\)"):
        dither.load(given)
    with pytest.raises(FileError, match="another architecture"):
        dither.load(given, nn.Linear(3, 5))
    with pytest.raises(FileError, match=r"'weight' is torch\.float32 in .* torch\.float64 in the model"):
        dither.load(given, nn.Linear(3, 4).double())
    _container.write(given, "bandit agent", _container.read(given, "bandit agent") | {"trained": ["weight"]})
    with pytest.raises(FileError, match="requires_grad for 'bias'"):
        dither.load(given, nn.Linear(3, 4))


@pytest.mark.parametrize(
    "edit",
    [
        lambda tree: tree.update(state={}),
        lambda tree: tree.update(agent="of the future"),
        lambda tree: tree["arguments"].update(of_the_future=1),
        lambda tree: tree["state"].update(counts=[3]),
        lambda tree: tree["state"]["learner"].update(optimizer={}),
        lambda tree: tree["state"]["buffer"].update(added=5),
        lambda tree: tree["state"]["buffer"]["actions"].fill_(4),
    ],
)
def test_a_tree_with_another_layout_is_refused(edit, tmp_path):
    path = tmp_path / "agent"
    started("sghmc").save(path)
    edit(tree := _container.read(path, "bandit agent"))
    _container.write(path, "bandit agent", tree)
    with pytest.raises(FileError, match="layout of an agent"):
        dither.load(path)


def test_a_damaged_file_is_refused(tmp_path):
    path = tmp_path / "agent"
    started("sghmc").save(path)
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1]), whole.replace(b"sghmc", b"sghmd")):
        path.write_bytes(damaged)
        with pytest.raises(FileError, match="damaged"):
            dither.load(path)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_actions": 0}, "num_actions"),
        ({"method": "hmc"}, "method must be one of"),
        ({"bufer_size": 5}, "Did you mean 'buffer_size'"),
        ({"init_std": 0.1}, "takes no keyword 'init_std'"),
        ({"buffer_size": 0}, "buffer_size"),
        ({"temperature": 0}, "temperature"),
        ({"friction": 2}, "friction"),
        ({"prior": torch.distributions.Normal(0, 1)}, "dither.priors"),
        ({"model": nn.Linear}, "torch.nn.Module"),
        ({"model": nn.Linear(3, 5)}, r"each of the 4 actions.*\(2, 5\)"),
        ({"model": nn.Linear(2, 4)}, r"failed on contexts of shape \(2, 3\)"),
        ({"model": nn.Linear(3, 4).requires_grad_(False)}, "nothing to train"),
        ({"model": own_module(), "compiled": True}, "compiled=True cannot"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        ThompsonAgent(**{"num_features": 3, "num_actions": 4} | keywords)
