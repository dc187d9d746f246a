"""An embedding's padding row keeps its value under every method, and takes no part in the posterior."""

import copy

import pytest
import torch
import torch.nn.functional as F
from optim.methods import BURN_IN, METHODS, SELF_TUNED, assert_identical, build, every_method, train
from torch import nn

import dither
from dither import priors
from dither.errors import DivergenceError

pytestmark = pytest.mark.filterwarnings("ignore:The model has half-precision")
PAD, WORDS = 2, 5
TOKENS = torch.randint(WORDS, (30, 3), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS[:, 0]


class Tagger(nn.Module):
    def __init__(self, row=0.5, tied=False):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 3, padding_idx=PAD), nn.Linear(3, WORDS)
        self.words.weight.data[PAD] = row
        if tied:
            self.head.weight = self.words.weight

    def forward(self, tokens):
        vectors = self.words(tokens)
        self.saw = vectors[tokens == PAD].detach()
        return self.head(vectors.sum(1))

    def loss(self):
        return F.cross_entropy(self(TOKENS).float(), LABELS)


def assert_held(posterior, row=0.5, name="words.weight"):
    drawn = posterior.sample(8)[name]
    assert (drawn[:, PAD] == row).all() and (posterior.mean[name][PAD] == row).all()
    assert not posterior.std[name][PAD].any()
    assert posterior.num_draws == 1 or posterior.std[name][PAD + 1].any()


@pytest.mark.parametrize("method", METHODS | SELF_TUNED)
@pytest.mark.parametrize("kind", ["plain", "tied", "bfloat16"])
def test_the_row_stays_in_every_pass_and_every_draw(method, kind):
    model = Tagger(tied=kind == "tied").to(torch.bfloat16 if kind == "bfloat16" else torch.float32)
    optimizer = build(method, model, num_data=300)
    for _ in range(BURN_IN + 10):
        train(optimizer, model.loss)
        assert (model.saw == 0.5).all() and (model.words.weight[PAD] == 0.5).all()
    assert_held(optimizer.posterior())


@pytest.mark.parametrize("method", ["map", "bbb", "sgld", "sghmc", "hmc"])
def test_fit_keeps_it_in_every_chain_and_file(method, tmp_path):
    settings = {"likelihood": "categorical", "epochs": 200, "chains": 2, "seed": 0, "progress": False}
    posterior = dither.fit(Tagger(), (TOKENS, LABELS), method=method, **settings)
    posterior.save(tmp_path / "file")
    assert_held(dither.load(tmp_path / "file", Tagger()))


@every_method
def test_a_refused_step_an_edit_and_a_resumed_run_keep_it(method):
    optimizer = build(method, model := Tagger())
    train(optimizer, model.loss, 3)
    with pytest.raises(DivergenceError):
        train(optimizer, lambda: model.loss() * torch.nan)
    assert (model.words.weight[PAD] == 0.5).all()
    model.words.weight.data[PAD] = 0.25
    resumed = build(method, twin := copy.deepcopy(model))
    resumed.load_state_dict(optimizer.state_dict())
    assert train(optimizer, model.loss, 3) == train(resumed, twin.loss, 3)
    assert_identical(resumed.state_dict()["state"], optimizer.state_dict()["state"])
    assert (twin.saw == 0.25).all()


@pytest.mark.parametrize("point", [False, True])
def test_it_stays_under_a_held_draw_with_several_draws_a_step_and_once_frozen(point):
    groups = ["head", {"params": "words", "point": point}]
    optimizer = build("bbb", model := Tagger(), prior=priors.ScaleMixture(), params=groups)
    with optimizer.sampled():
        for step in range(4):
            model.words.requires_grad_(step < 2)
            model.loss().backward()
            optimizer.accumulate()
            assert (model.words.weight[PAD] == 0.5).all()
            train(optimizer, model.loss)
    assert (optimizer.posterior().sample(4)["words.weight"][:, PAD] == 0.5).all()


@pytest.mark.parametrize("row", [0.0, 0.5])
@pytest.mark.parametrize("fraction", [0.0, 0.2])
@pytest.mark.parametrize("way", ["start", "prior"])
def test_a_posterior_with_such_a_row_can_be_pruned_and_trained_further(way, fraction, row):
    optimizer = build("bbb", model := Tagger(row))
    train(optimizer, model.loss, 3)
    first = optimizer.posterior().prune(fraction)
    optimizer = build("bbb", model, **{way: first if way == "start" else first.as_prior()})
    train(optimizer, model.loss, 3)
    assert_held(further := optimizer.posterior(), row)
    assert all(std.isfinite().all() for std in further.std.values())
    assert further.pruned_fraction <= first.pruned_fraction


@pytest.mark.parametrize("method", ["bbb", "hierarchical_sghmc"])
@pytest.mark.parametrize("kl", ["auto", "sampled"])
def test_the_rows_value_has_no_say_in_a_learned_scale(method, kl):
    """EmbeddingBag leaves the row out of its sums, so only the prior could tell the two runs apart."""
    results, options = [], {"kl": kl} if method == "bbb" else {}
    for row in 0.0, 50.0:
        torch.manual_seed(0)
        model = nn.EmbeddingBag(WORDS, WORDS, padding_idx=PAD)
        optimizer = build(method, model, prior=priors.Hierarchical(), **options)
        for step in range(BURN_IN + 15):
            train(optimizer, lambda model=model: F.cross_entropy(model(TOKENS), LABELS))
            if not step:
                model.weight.data[PAD] = row
        posterior = optimizer.posterior()
        results.append((posterior.settings["prior_scales"], posterior.std))
    assert_identical(*results)


def test_an_adapter_adds_nothing_to_the_row():
    peft = pytest.importorskip("peft")
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["words"]), Tagger())
    train(build("bbb", model, init_std=0.3), model.loss, 3)
    assert (model.saw == 0.5).all()
