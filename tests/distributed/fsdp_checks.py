"""Runs on each of two ranks."""

import contextlib
import io
import math
from unittest import mock

import pytest
import torch
import torch.utils.checkpoint
from distributed.launching import assert_same_on_all_ranks, folder, main
from distributed.problems import (
    METHODS,
    assert_alike,
    assert_holds_the_mean_and_keeps_edits,
    assert_identical,
    assert_keeps_a_padding_row,
    backward,
    build,
    data,
    network,
    own_half,
    recover_known_posterior,
    seeded,
    summary,
    train,
)
from torch import distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import dither
from dither import _updates
from dither.errors import DivergenceError, InputError, StateError


class Recomputing(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
        return x


def shard(model, **options):
    return fully_shard(model, **{"mesh": init_device_mesh("cpu", (2,))} | options)


def sharded(model=None, **options):
    """The first layer is a unit inside the root, which keeps the others whole after a forward pass."""
    model = model or network()
    shard(model[0], **options)
    return shard(model, **options)


def train_half(optimizer, model, steps):
    train(optimizer, model, *own_half(*data()), steps)


def whole_state(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


@contextlib.contextmanager
def noise_that_ignores_sharding(optimizer):
    """Gives each shard its rows of the whole tensor's noise, so that runs can be compared step by step."""
    real, params = (
        _updates.Noise,
        {param.index: (place, param) for place, param in enumerate(optimizer.method.trained.params)},
    )

    def noise(kind, key, tensor, tick):
        place, param = params[tensor]
        generator = torch.Generator().manual_seed((key + 100 * tick + place) % 2**32)
        whole = torch.randn(param.tensor.shape, generator=generator, dtype=torch.float64)
        return real(_updates.GIVEN, key, tensor, tick, param.take(whole).clone())

    with mock.patch.object(_updates, "Noise", noise):
        yield


def assert_matches_one_process(method, steps=None, model=None, **changes):
    plain, model = network(), model or sharded()
    optimizers = build(method, model, seed=dist.get_rank(), **changes), build(method, plain, **changes)
    divergences = []
    for optimizer, called, batch in zip(optimizers, (model, plain), (own_half(*data()), data()), strict=True):
        with noise_that_ignores_sharding(optimizer):
            train(optimizer, called, *batch, steps or METHODS[method][2])
            divergences.append(optimizer.kl_divergence() if method == "bbb" else 0.0)
    assert math.isclose(*divergences, rel_tol=1e-8)
    assert optimizers[0].clipped_fraction == optimizers[1].clipped_fraction
    assert_same_on_all_ranks(summary(posterior := optimizers[0].posterior()))
    assert_alike(posterior, optimizers[1].posterior())
    return optimizers


def check_shards_match_one_process_on_the_same_noise():
    for method in METHODS:
        optimizer, _ = assert_matches_one_process(method, max_grad_norm=0.5)
        assert optimizer.clipped_fraction > 0


def check_the_torch_rules_take_empty_shards():
    for method in "bbb", "tuned sghmc":
        assert_matches_one_process(method, fused=False)


def check_a_likelihood_inside_the_model_can_be_left_unsharded():
    model = network()
    model[1].likelihood = likelihood = dither.likelihoods.Gaussian().double()
    model = sharded(model, ignored_params=set(likelihood.parameters()))
    train_half(optimizer := build("sghmc", model, likelihood=likelihood), model, 25)
    assert_same_on_all_ranks([likelihood.std, summary(optimizer.posterior())])


def check_scales_are_fitted_to_whole_tensors():
    with mock.patch("dither._methods._mean_field._STEPS_BEFORE_SCALE_FITS", 10):
        assert_matches_one_process("bbb")


def check_friction_is_tuned_on_whole_tensors():
    with mock.patch("dither._methods._adaptation._tuner._FEWEST_VISITS", 3):
        ours, alone = (
            one.posterior().settings["friction"] for one in assert_matches_one_process("tuned sghmc")
        )
    assert math.isclose(ours, alone, rel_tol=1e-8) and ours != 0.05


def check_the_longest_step_follows_whole_tensors():
    with mock.patch("dither._methods._adaptation._tuner._LONGEST_TURN", 1e-5):
        assert_matches_one_process("tuned sgld")


def check_priors_see_whole_tensors():
    def smooth(weights):
        return -weights.diff(dim=0).square().sum() - weights.square().sum()

    center = {name: value + 1 for name, value in network(5).state_dict().items()}
    spread = {name: value.abs() + 0.1 for name, value in center.items()}
    for prior in smooth, dither.priors.Normal(spread, center=center), dither.priors.Laplace(1.0):
        assert_matches_one_process("bbb", 3, prior=prior)
    # The last layer descends faster than the others, also when it is the only one that is not sharded.
    model = network()
    model = sharded(model, ignored_params=set(model[4].parameters()))
    assert_matches_one_process("tuned sgld", model=model, prior=dither.priors.Hierarchical(center="current"))


def check_frozen_ignored_and_point_weights():
    for method in "bbb", "tuned sghmc":
        model = network()
        model[2].bias.data += dist.get_rank()
        params = ["2", {"params": "4", "point": True, "prior": dither.priors.Normal(1.0)}]
        assert_matches_one_process(
            method, model=sharded(model, ignored_params={model[2].bias}), params=params
        )


def check_a_run_starts_from_a_whole_posterior():
    optimizer = build("bbb", model := network(7))
    train(optimizer, model, *data(), 5)
    assert_matches_one_process("bbb", 3, start=optimizer.posterior())
    with pytest.raises(InputError, match="pruned"):
        build("bbb", sharded(), start=optimizer.posterior().prune(0.5))


def check_the_draw_and_the_mean_swap_under_gathered_weights():
    x, y = own_half(*data())
    for reshard in None, True, False:
        model = sharded(reshard_after_forward=reshard)
        model(x)  # leaves the root's parameters whole
        optimizer = build("bbb", model, init_std=0.3)
        for _ in range(2):
            train_half(optimizer, model.train(), 2)
            with torch.no_grad():
                drawn, again = model(x), model(x)
                (plain := network()).load_state_dict(whole_state(model))
                at_mean = model.eval()(x)
                with optimizer.sampled():
                    other = model(x)
            assert torch.equal(drawn, again) and not torch.allclose(drawn, at_mean)
            assert not torch.allclose(other, drawn) and not torch.allclose(other, at_mean)
            torch.testing.assert_close(at_mean, plain(x))
            torch.testing.assert_close(optimizer.posterior().mean, plain.state_dict())
        optimizer.zero_grad()
        backward(optimizer, model, x, y)
        with pytest.raises(StateError, match="at the mean"):
            optimizer.step()


def check_a_padding_row_stays():
    assert_keeps_a_padding_row(shard)


def check_between_steps_the_model_holds_the_mean():
    assert_holds_the_mean_and_keeps_edits(sharded(), lambda tensor: tensor.to_local())


def check_a_sampler_is_not_left_with_stale_whole_weights():
    model, x = sharded(), data()[0]
    optimizer = build("sgld", model)
    backward(optimizer, model, *own_half(*data()))
    with torch.no_grad():
        model(x)
        optimizer.step()
        outputs = model(x)
    (plain := network()).load_state_dict(whole_state(model))
    torch.testing.assert_close(outputs, plain(x))


def check_accumulation_without_sync():
    x, y = own_half(*data())
    (optimizer, model), (expected, other) = ((build("bbb", one), one) for one in (sharded(), sharded()))
    for _ in range(3):
        optimizer.zero_grad()
        for part in slice(0, 4), slice(4, 8):
            model.set_requires_gradient_sync(bool(part.start))
            backward(optimizer, model, x[part], y[part], 0.5)
        optimizer.step()
    train_half(expected, other, 3)
    assert_alike(optimizer.posterior(), expected.posterior())


def check_a_bad_gradient_in_one_shard_is_refused_on_all_ranks():
    for method in "map", "sghmc":
        optimizer = build(method, model := sharded())
        before = whole_state(model)
        backward(optimizer, model, *own_half(*data()))
        model[4].weight.grad.to_local()[...] = torch.nan  # rank 1 has none of it
        with pytest.raises(DivergenceError, match=r"'4.weight' is not finite"):
            optimizer.step()
        torch.testing.assert_close(whole_state(model), before, rtol=0, atol=0)
        train_half(optimizer, model, 1)


def check_an_overflow_in_one_shard_is_skipped_on_all_ranks():
    for method in "bbb", "sghmc":
        model, scaler = sharded(), torch.amp.GradScaler("cpu", init_scale=1024)
        optimizer, plain = build(method, model), build(method, twin := sharded())
        for step in range(26):
            optimizer.zero_grad()
            backward(optimizer, model, *own_half(*data()), share=scaler.scale(torch.ones(())))
            if step == 25 and dist.get_rank() == 1:
                model[0].weight.grad.to_local()[0, 0] = math.inf
            scaler.step(optimizer)
            scaler.update()
        assert (optimizer.steps, scaler.get_scale()) == (25, 512)
        train_half(plain, twin, 25)
        assert_alike(optimizer.posterior(), plain.posterior())


def check_activation_checkpointing_changes_nothing():
    for method in "bbb", "sghmc":
        optimizer, plain = build(method, model := sharded(Recomputing(*network()))), sharded()
        train_half(optimizer, model, 25)
        train_half(expected := build(method, plain), plain, 25)
        assert_alike(optimizer.posterior(), expected.posterior())


def check_the_state_resumes_exactly():
    def states(optimizer):
        parts = {
            "model": optimizer.method.trained.model,
            "optimizer": optimizer,
            "likelihood": optimizer.likelihood,
        }
        return parts, {name: part.state_dict() for name, part in parts.items()}

    for method in "bbb", "tuned sghmc":
        optimizer = build(method, model := sharded(), seed=None)
        train_half(optimizer, model, 30)
        torch.save(states(optimizer)[1], file := io.BytesIO())
        checkpoint.save(states(optimizer)[1], checkpoint_id=folder() / method)
        train_half(optimizer, model, 30)
        for distributed_checkpoint in False, True:
            again = build(method, model := sharded(network(3)), seed=None)
            parts, saved = states(again)
            if distributed_checkpoint:
                checkpoint.load(saved, checkpoint_id=folder() / method)
            else:
                saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            train_half(again, model, 30)
            assert_identical(again.posterior(), optimizer.posterior())

    dist.all_gather_object(both := [None, None], again.state_dict())
    with pytest.raises(InputError, match=f"not for shard {dist.get_rank()} of 2"):
        again.load_state_dict(both[1 - dist.get_rank()])
    with pytest.raises(InputError, match="not for an unsharded model"):
        build(method, network()).load_state_dict(both[0])


def check_the_posterior_needs_no_process_group():
    """Its test loads the files in a process that is in no job."""
    with seeded(0):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 1))
    model[2].weight = model[0].weight
    shard([model[0], model[2]], mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32))
    x, y = (part.float() for part in data())
    optimizer = build("sghmc", shard(model), likelihood="gaussian", burn_in=2, draws_dir=folder() / "draws")
    train(optimizer, model, *own_half(x, y), 8)
    posterior = optimizer.posterior()
    assert posterior.num_draws == 3 and isinstance(posterior.diagnose((x, y)).ok, bool)
    if dist.get_rank() == 1:
        posterior.save(folder() / "sharded.safetensors")
        torch.save((posterior, x, posterior.predict(x).std), folder() / "sharded.pickle")


def check_refusals():
    def sharded_afterwards(method, wrap):
        optimizer = build(method, model := network(), likelihood=dither.likelihoods.Gaussian(1.0))
        train_half(optimizer, wrap(model), 1)

    def old(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    line, grid = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))
    with_likelihood = nn.Sequential(nn.Linear(2, 2), dither.likelihoods.Gaussian())
    for attempt, cause in [
        (lambda: build("map", old(network())), "FSDP1"),
        (lambda: build("map", old(network()).module), "FSDP1"),
        (lambda: build("map", sharded(mesh=grid)), "placements"),
        (
            lambda: build("map", shard(nn.Linear(2, 2, bias=False), shard_placement_fn=lambda _: Shard(1))),
            "placements",
        ),
        (lambda: build("map", parallelize_module(nn.Linear(2, 2), line, ColwiseParallel())), "did not make"),
        (lambda: build("map", sharded()[2]), "only a part"),
        (lambda: build("map", shard(with_likelihood), likelihood=with_likelihood[1]), "ignored_params"),
        (lambda: dither.fit(sharded(), data(), likelihood="gaussian"), "sharded"),
    ]:
        with pytest.raises(InputError, match=cause):
            attempt()
    for method, wrap in ("map", sharded), ("bbb", sharded), ("map", old):
        with pytest.raises(StateError, match="sharded after"):
            sharded_afterwards(method, wrap)
    with pytest.raises(StateError, match=r"num_data is 16.0 on rank 0 and 17.0 on rank 1"):
        train_half(build("map", model := sharded(), num_data=16 + dist.get_rank()), model, 1)


def check_another_forward_method_cannot_see_stale_weights():
    class Generating(nn.Sequential):
        def generate(self, x):
            return self[0](x)

    model, x = shard(Generating(nn.Linear(3, 2).double())), data()[0]
    register_fsdp_forward_method(model, "generate")
    optimizer = build("bbb", model)
    with torch.no_grad():
        at_mean = model.eval().generate(x)
        with optimizer.sampled():
            assert not torch.allclose(model.generate(x), at_mean)
        with pytest.raises(StateError, match=r"inside optimizer.sampled"):
            model.train().generate(x)


def check_a_known_posterior_in_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, output_dtype=torch.float32)
    for method in "bbb", "sghmc":
        recover_known_posterior(lambda model: shard(model, mp_policy=policy), method)


def check_a_known_posterior_with_other_noise_in_each_shard():
    for method in "bbb", "sghmc", "tuned sghmc":
        posterior = recover_known_posterior(shard, method)
        assert_same_on_all_ranks(posterior.std)
        if method != "bbb":
            # Row i and row 151 + i have the same place in their shards. One noise would tie them.
            draws = posterior.sample(None)["weight"] - posterior.mean["weight"]
            assert (
                torch.cosine_similarity(draws[:, :150].flatten(), draws[:, 151:].flatten(), dim=0).abs() < 0.1
            )
    model = shard(nn.Linear(1, 2000, bias=False))
    model.weight.detach().zero_()
    with build("bbb", model).sampled():
        assert torch.corrcoef(model(torch.ones(1)).detach().view(2, -1))[0, 1].abs() < 4 / math.sqrt(1000)


if __name__ == "__main__":
    main(globals())
