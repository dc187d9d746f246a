"""Runs on each of two ranks."""

import copy
import gc
import io
import itertools
import warnings

import pytest
import torch
from distributed.launching import assert_same_on_all_ranks, folder, main
from distributed.problems import (
    METHODS,
    ROWS,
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
    solved_alone,
    summary,
    train,
)
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import dither
from dither.errors import DitherWarning, DivergenceError, InputError, StateError


def replica(method, order="wrapper", **changes):
    """Only rank 0 has the weights and the seed of `solved_alone`."""
    model, changes = network(dist.get_rank()), {"seed": dist.get_rank()} | changes
    if order == "before":
        optimizer = build(method, model, **changes)
        return optimizer, DDP(model)
    wrapper = DDP(model)
    return build(method, wrapper if order == "wrapper" else model, **changes), wrapper


def train_half(optimizer, wrapper, steps):
    train(optimizer, wrapper, *own_half(*data()), steps)


def check_replicas_are_identical_and_match_one_process():
    # The first wrapper is older than the first optimizer, so it has to be searched for.
    for method, (_, _, steps) in METHODS.items():
        expected = None
        for order in "after", "before", "wrapper":
            optimizer, wrapper = replica(method, order, max_grad_norm=0.5)
            train_half(optimizer, wrapper, steps)
            expected = expected or solved_alone(method, max_grad_norm=0.5)
            assert 0 < optimizer.clipped_fraction == expected.clipped_fraction
            assert_same_on_all_ranks([summary(optimizer.posterior()), list(wrapper.parameters())])
            assert_alike(optimizer.posterior(), expected.posterior())


def check_the_wrappers_options_and_a_grad_scaler_change_nothing():
    for method in "bbb", "sghmc":
        expected = solved_alone(method, 25).posterior()
        for option in "find_unused_parameters", "gradient_as_bucket_view", "static_graph":
            wrapper, scaler = DDP(network(), **{option: True}), torch.amp.GradScaler("cpu", growth_interval=4)
            optimizer = build(method, wrapper)
            for step in range(26):
                optimizer.zero_grad()
                overflows = step == 25 and dist.get_rank() == 1
                share = scaler.scale(torch.tensor(torch.inf if overflows else 1.0))
                backward(optimizer, wrapper, *own_half(*data()), share=share)
                scaler.step(optimizer)
                scaler.update()
            assert optimizer.steps == 25
            assert_alike(optimizer.posterior(), expected)


def check_a_prior_centred_before_wrapping_is_centred_on_rank_0():
    prior = dither.priors.Normal(0.1, center="current")
    for method in "bbb", "sghmc":
        optimizer, wrapper = replica(method, "before", prior=prior)
        train_half(optimizer, wrapper, 25)
        assert_alike(optimizer.posterior(), solved_alone(method, 25, prior=prior).posterior())


def check_a_draw_is_not_broadcast_as_the_mean():
    model = network(dist.get_rank())
    optimizer = build("bbb", model, seed=dist.get_rank())
    model(data()[0])
    train_half(optimizer, DDP(model), 5)
    assert_alike(optimizer.posterior(), solved_alone("bbb", 5).posterior())


def check_a_padding_row_stays():
    assert_keeps_a_padding_row(DDP)


def check_between_steps_the_model_holds_the_mean():
    assert_holds_the_mean_and_keeps_edits(DDP(network()))


def check_accumulation_under_no_sync():
    x, y = own_half(*data())
    for method in "bbb", "sghmc":
        optimizer, wrapper = replica(method)
        for _ in range(25):
            optimizer.zero_grad()
            with wrapper.no_sync():
                backward(optimizer, wrapper, x[:4], y[:4], 0.5)
            with pytest.raises(StateError, match="no_sync"):
                optimizer.step()
            backward(optimizer, wrapper, x[4:], y[4:], 0.5)
            optimizer.step()
        assert_alike(optimizer.posterior(), solved_alone(method, 25).posterior())


def check_several_draws_a_step_in_sampled_blocks():
    model = network()
    runs = (*replica("bbb"), own_half(*data())), (build("bbb", model), model, data())
    for optimizer, called, batch in runs:
        called.eval()
        for finish in [optimizer.accumulate, optimizer.step] * 4:
            optimizer.zero_grad()
            with optimizer.sampled():
                backward(optimizer, called, *batch)
            finish()
    assert_alike(runs[0][0].posterior(), runs[1][0].posterior())


def check_one_rank_may_look_at_draws_and_take_the_posterior():
    optimizer, wrapper = replica("bbb")
    for _ in range(3):
        if dist.get_rank() == 0:
            with optimizer.sampled(), torch.no_grad():
                wrapper.module(data()[0])
        train_half(optimizer, wrapper, 8)
        if dist.get_rank() == 0:
            optimizer.posterior(), optimizer.state_dict(), optimizer.kl_divergence()
    assert_alike(optimizer.posterior(), solved_alone("bbb", 24).posterior())


def check_the_posterior_is_of_the_plain_module():
    path, x = folder() / f"ddp{dist.get_rank()}.safetensors", data()[0]
    names = ["module.0.weight", "4"]
    expected = solved_alone("bbb", 3, params=["0.weight", "4"]).posterior()
    for wrap in (
        DDP,
        lambda m: torch.compile(DDP(m), backend="eager"),
        lambda m: DDP(torch.compile(m, backend="eager")),
    ):
        wrapper = wrap(network())
        optimizer = build("bbb", wrapper, seed=dist.get_rank(), params=names)
        train_half(optimizer, wrapper, 3)
        assert_alike(optimizer.posterior(), expected)
        optimizer.posterior().save(path)
        assert torch.equal(dither.load(path, network()).outputs(x), optimizer.posterior().outputs(x))


def check_a_noise_level_that_starts_from_a_batch_stays_in_step():
    class WithLikelihood(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.likelihood = network(), dither.likelihoods.Gaussian().double()

        def forward(self, x):
            return self.net(x)

    for method, place in itertools.product(["bbb", "sghmc"], ["outside", "inside", "inside, wrapped later"]):
        model, reductions = network() if place == "outside" else WithLikelihood(), []
        wrapper = None if "later" in place else DDP(model)
        if wrapper:
            wrapper.register_comm_hook(
                reductions, lambda seen, bucket: seen.append(1) or allreduce_hook(None, bucket)
            )
        optimizer = build(method, model, likelihood=getattr(model, "likelihood", "gaussian"), seed=None)
        wrapper = wrapper or DDP(model)
        train_half(optimizer, wrapper, 1)
        first = optimizer.likelihood.std
        train_half(optimizer, wrapper, 24)
        assert optimizer.likelihood.std != first
        assert len(reductions) == (0 if "later" in place else 25)
        assert_same_on_all_ranks([optimizer.likelihood.std, optimizer.posterior().predict(data()[0]).std])


def check_all_ranks_resume_from_the_checkpoint_of_rank_0():
    for method in "bbb", "tuned sghmc":
        optimizer, wrapper = replica(method)
        train_half(optimizer, wrapper, 30)
        torch.save(
            [part.state_dict() for part in (wrapper, optimizer, optimizer.likelihood)], file := io.BytesIO()
        )
        dist.broadcast_object_list(saved := [file.getvalue()])
        train_half(optimizer, wrapper, 30)

        again, rewrapped = replica(method, seed=None)
        for part, state in zip(
            (rewrapped, again, again.likelihood), torch.load(io.BytesIO(saved[0])), strict=True
        ):
            part.load_state_dict(state)
        train_half(again, rewrapped, 30)
        assert_identical(again.posterior(), optimizer.posterior())


def check_a_bad_batch_on_one_rank_is_refused_on_all():
    optimizer, wrapper = replica("map")
    x, y = own_half(*data())
    with pytest.raises(DivergenceError, match="NaN"):
        train(optimizer, wrapper, x * (torch.nan if dist.get_rank() else 1), y, 1)
    train_half(optimizer, wrapper, 3)
    assert_alike(optimizer.posterior(), solved_alone("map", 3).posterior())


def check_one_rank_can_work_alone():
    optimizer, wrapper = replica("bbb")
    train_half(optimizer, wrapper, 2)
    if dist.get_rank() == 1:
        x, y = data()
        for method in METHODS:
            solved_alone(method, 5)
        dither.fit(
            wrapper, (x, y), likelihood="gaussian", method="bbb", epochs=5, compiled=False, progress=False
        )
        with warnings.catch_warnings(action="ignore"):  # of so few rows
            dither.BayesianRegressor(method="map", random_state=0).fit(x.numpy(), y.numpy()[:, 0])
        agent = dither.ThompsonAgent(num_features=3, num_actions=2, seed=0)
        for row in x:
            agent.update(row, agent.act(row), 1.0)
        twin = copy.deepcopy(optimizer)
        train(twin, twin.method.trained.model, x, y, 2)
        with pytest.warns(DitherWarning, match="did not come through the wrapper"):
            train(build("sghmc", wrapper.module), wrapper.module, x, y, 25)


def check_drift_is_an_error_on_all_ranks():
    def edit_a_weight(optimizer, wrapper):
        wrapper.module[2].bias.data += 1e-3

    def change_the_rate(optimizer, wrapper):
        optimizer.param_groups[0]["lr"] /= 2

    def step_alone(optimizer, wrapper):
        with pytest.warns(DitherWarning, match="steps alone"):
            train_half(optimizer, wrapper.module, 1)

    for spoil, cause in (
        (edit_a_weight, "'2.bias' on rank 1"),
        (change_the_rate, "lr is"),
        (step_alone, "steps is"),
    ):
        optimizer, wrapper = replica("sghmc")
        train_half(optimizer, wrapper, 2)
        if dist.get_rank() == 1:
            spoil(optimizer, wrapper)
        with pytest.raises(StateError, match=f"drifted apart.*{cause}"):
            train_half(optimizer, wrapper, 20)


def check_a_gradient_that_ddp_does_not_average_is_noticed():
    model = network()
    model[0].requires_grad_(False)
    wrapper = DDP(model)
    optimizer = build("map", model.requires_grad_(), lr=1e-9)
    with pytest.raises(StateError, match="different gradients"):
        train_half(optimizer, wrapper, 1)


def check_a_difference_in_rounding_is_repaired():
    optimizer, wrapper = replica("sghmc")
    train_half(optimizer, wrapper, 2)
    wrapper.module[0].weight.data += 1e-15 * dist.get_rank()
    train_half(optimizer, wrapper, 25)
    assert_same_on_all_ranks(list(wrapper.parameters()))


def check_replicas_without_ddp_are_warned_only_if_they_drift():
    for seed, averages, warns in (
        (dist.get_rank(), True, True),
        (0, True, False),
        (dist.get_rank(), False, False),
    ):
        model = network()
        optimizer = build("sghmc", model, seed=seed, likelihood=dither.likelihoods.Gaussian(1.0))
        for parameter in model.parameters() if averages else ():
            parameter.register_post_accumulate_grad_hook(lambda one: dist.all_reduce(one.grad))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(optimizer, model, *(own_half(*data()) if averages else data()), 5)
        dist.all_reduce(count := torch.tensor(sum("drifted apart" in str(one.message) for one in caught)))
        assert bool(count) == warns


def check_refusals():
    for method in "bbb", "sgld":
        with pytest.raises(InputError, match=r"num_data is 16.0 on rank 0 and 17.0 on rank 1"):
            train_half(*replica(method, num_data=ROWS + dist.get_rank()), 1)
    optimizer, wrapper = replica("map")
    with pytest.raises(InputError, match="join"), wrapper.join():
        train_half(optimizer, wrapper, 1)
    model = network()
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
    with pytest.raises(InputError, match=r"ignore '0.bias'"):
        build("map", DDP(model))
    with pytest.raises(InputError, match="'0' is wrapped"):
        build("map", nn.Sequential(DDP(network())))


def check_nothing_keeps_an_optimizer_alive():
    optimizer, wrapper = replica("bbb")
    train_half(optimizer, wrapper, 2)
    mean = optimizer.posterior().mean
    wrapper(data()[0]).sum().backward()
    del optimizer
    gc.collect()
    wrapper(data()[0]).sum().backward()
    torch.testing.assert_close(dict(wrapper.module.named_parameters()), mean)


def check_a_known_posterior():
    for method in "bbb", "sghmc", "tuned sghmc":
        assert_same_on_all_ranks(recover_known_posterior(DDP, method).std)


if __name__ == "__main__":
    main(globals())
