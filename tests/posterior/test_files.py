import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import distributions, nn

import dither
from dither import likelihoods as lk
from dither.errors import FileError, InputError

each_method = pytest.mark.parametrize("method", ["map", "bbb", "sgld"])
X, Y = torch.linspace(-1, 1, 24).reshape(8, 3).sin(), torch.arange(8) % 2


def network(outputs=1, hidden=4):
    return nn.Sequential(nn.Linear(3, hidden), nn.BatchNorm1d(hidden), nn.Tanh(), nn.Linear(hidden, outputs))


def tied():
    model = nn.Sequential(nn.Embedding(2, 3), nn.Linear(3, 2, bias=False))
    model[1].weight = model[0].weight
    return model


def channels_last():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 2))
    return model.to(memory_format=torch.channels_last)


class Laplace(lk.Likelihood):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def distribution(self, outputs):
        return distributions.Laplace(outputs, self.log_scale.exp())


class OwnFamily(distributions.Gumbel):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "posterior.safetensors"


@pytest.fixture
def saved(train, path):
    posterior = train(network(), X, Y, steps=2).posterior()
    posterior.save(path)
    return posterior


def assert_same(first, second, x=X):
    def contents(posterior):
        p = posterior.predict(x)
        return posterior.mean, posterior.std, p.outputs, p.draw_weights, p.log_prob(Y)

    torch.testing.assert_close(contents(first), contents(second), rtol=0, atol=0)
    assert (repr(first), first.settings, first.history) == (repr(second), second.settings, second.history)


def rewrite(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({name: value.clone() for name, value in load_file(path).items()}, path, metadata | changes)


@each_method
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.filterwarnings("ignore::dither.errors.DitherWarning")
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: network(2), X),
        (tied, Y),
        (channels_last, torch.arange(64.0).reshape(8, 2, 2, 2).sin()),
        (lambda: network(2).bfloat16(), X.bfloat16()),
        (lambda: network(2).double(), X.double()),
    ],
    ids=["batchnorm", "tied", "channels_last", "bfloat16", "float64"],
)
def test_round_trip_into_a_fresh_model(train, path, make, x, method, on_disk):
    posterior, fresh = train(make(), x, Y, method, "categorical").posterior(), make()
    before = {name: value.clone() for name, value in fresh.state_dict().items()}
    posterior.save(path)
    assert_same(dither.load(path, fresh, on_disk=on_disk), posterior, x)
    torch.testing.assert_close(fresh.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["laplace", distributions.StudentT(5.0), distributions.Uniform(0.0, 1.0)])
def test_round_trip_of_each_family(train, path, family):
    posterior = train(network(), X, Y, "bbb", family=family).posterior()
    posterior.save(path)
    assert_same(dither.load(path, network()), posterior)


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        ("gaussian", 1),
        ("student_t", 1),
        ("negative_binomial", 1),
        ("bernoulli", 1),
        (lk.Gaussian(0.7), 1),
        (lk.StudentT(9, 0.7), 1),
        (lk.Heteroscedastic(0.2), 2),
    ],
    ids=str,
)
def test_round_trip_of_each_likelihood(train, path, likelihood, outputs):
    posterior = train(network(outputs), X, Y, likelihood=likelihood).posterior()
    posterior.save(path)
    assert_same(dither.load(path, network(outputs)), posterior)


@pytest.mark.parametrize("method", ["map", "bbb", "sghmc"])
def test_round_trip_of_several_chains(path, method):
    options = {"epochs": 3, "batch_size": 4, "chains": 3, "lr": 1e-3, "prior": dither.priors.Normal(1.0)}
    posterior = dither.fit(network(), (X, Y), likelihood="gaussian", method=method, progress=False, **options)
    posterior.save(path)
    loaded = dither.load(path, network())
    assert_same(loaded, posterior)
    assert loaded.predict(X).mean.shape == Y.shape


def test_naming_the_saved_likelihood_keeps_its_arguments(train, path):
    train(network(), X, Y, likelihood=lk.StudentT(df=9)).posterior().save(path)
    assert dither.load(path, network(), likelihood="student_t").likelihood.df == 9


@each_method
def test_ones_own_likelihood_is_passed_again(train, path, method):
    posterior = train(network(), X, Y, method, Laplace()).posterior()
    posterior.save(path)
    assert_same(dither.load(path, network(), likelihood=Laplace()), posterior)
    with pytest.raises(FileError, match="your own likelihood, Laplace"):
        dither.load(path, network())
    with pytest.raises(FileError, match="log_scale"):
        dither.load(path, network(), likelihood="gaussian")


def test_ones_own_family_is_passed_again(train, path):
    posterior = train(network(), X, Y, "bbb", family=OwnFamily(0.0, 1.0)).posterior()
    posterior.save(path)
    assert_same(dither.load(path, network(), family=OwnFamily(0.0, 1.0)), posterior)
    with pytest.raises(FileError, match="family="):
        dither.load(path, network())


def test_frozen_weights_stay_out_of_the_file_and_are_checked(train, path):
    model = network()
    posterior = train(model, X, Y, params="3").posterior()
    posterior.save(path)
    assert not [name for name in load_file(path) if name.endswith("model.0.weight")]
    assert_same(dither.load(path, model), posterior)
    with pytest.raises(FileError, match=r"other frozen weights.*'0\.weight'"):
        dither.load(path, network())


def test_a_buffer_that_never_changes_is_stored_once(train, path):
    model = nn.Linear(3, 1)
    model.register_buffer("mask", torch.ones(50))
    train(model, X, Y).posterior().save(path)
    dither.load(path, model, on_disk=True).save(path.with_name("again"))
    for file in (path, path.with_name("again")):
        assert sum(name.endswith("mask") for name in load_file(file)) == 1


def test_draws_kept_on_disk_save_like_any_others(train, path, tmp_path):
    posterior = train(network(), X, Y, draws_dir=tmp_path / "draws").posterior()
    posterior.save(path)
    assert_same(dither.load(path, network()), posterior)


@pytest.mark.skipif(os.name == "nt", reason="Windows locks a mapped file")
def test_a_posterior_on_disk_survives_its_file_being_replaced(train, saved, path):
    mapped = dither.load(path, network(), on_disk=True)
    train(network(), X, Y).posterior().save(path)
    mapped.save(path)
    assert_same(mapped, saved)
    assert_same(dither.load(path, network()), saved)


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failed_write_leaves_the_old_file_and_no_litter(train, saved, path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        train(network(), X, Y).posterior().save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name == "nt", reason="POSIX permissions and links")
def test_saving_keeps_permissions_follows_links_and_makes_folders(saved, path, tmp_path):
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path)
    saved.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    saved.save(str(deep := tmp_path / "new folder" / "größe.v2"))
    assert_same(dither.load(str(deep), network()), saved)


def test_a_truncated_file_is_refused(saved, path):
    whole, model = path.read_bytes(), network()
    for length in (*range(10), *range(10, len(whole), 97), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(FileError, match="truncated"):
            dither.load(path, model)


def test_a_flipped_bit_is_refused_wherever_it_is(saved, path):
    whole, model = path.read_bytes(), network()
    for position in range(0, len(whole), 7):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        with pytest.raises(FileError):
            dither.load(path, model)


def test_a_newer_file_asks_for_an_upgrade(saved, path):
    rewrite(path, format_version="3")
    with pytest.raises(FileError, match=r"format version 3.*Upgrade"):
        dither.load(path, network())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: network(hidden=5), r"'0.weight' has shape \(4, 3\) in the file and \(5, 3\)"),
        (lambda: network()[:3], "the model lacks '3.weight'"),
        (lambda: network().append(nn.Linear(1, 1)), "the file lacks '4.weight'"),
    ],
)
def test_another_architecture_is_named(saved, path, make, words):
    with pytest.raises(FileError, match=f"another architecture.*{words}"):
        dither.load(path, make())


def test_a_pickle_is_refused_without_being_run(path, tmp_path):
    marker = tmp_path / "ran"

    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (marker,)

    for write in (torch.save, lambda value, file: file.write_bytes(pickle.dumps(value))):
        write(MakesAFile(), path)
        with pytest.raises(FileError, match="not a dither file"):
            dither.load(path, network())
    assert not marker.exists()


def test_other_mistakes_are_named(saved, path, tmp_path):
    with pytest.raises(InputError, match="needs the module too"):
        dither.load(path)
    with pytest.raises(InputError, match="file comes first"):
        dither.load(network(), path)
    with pytest.raises(FileNotFoundError, match="missing"):
        dither.load(tmp_path / "missing", network())
    with pytest.raises(IsADirectoryError):
        saved.save(tmp_path)
    save_file(network().state_dict(), path)
    with pytest.raises(FileError, match="not one that dither wrote"):
        dither.load(path, network())


def test_the_file_is_plain_safetensors_with_json(saved, path):
    with safe_open(path, "pt") as file:
        key = json.loads(file.metadata()["content"])["chains"][0]["draws"][1]["model.0.weight"]["$tensor"]
        assert torch.equal(file.get_tensor(key), saved.sample()["0.weight"][1])
