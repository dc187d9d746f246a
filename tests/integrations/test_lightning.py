import contextlib
import copy
import gc
import pickle
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import pytorch_lightning
import torch
from integrations import problem
from integrations.lightning_run import QUIET, Module, Steps, loader, make_trainer
from integrations.problem import SHORT, X, each_method, moments, own_loop
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import (
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from optim.methods import assert_identical
from torch.testing import assert_close
from torch.utils.data import DataLoader

import dither
from dither.errors import DitherWarning, InputError, StateError
from dither.integrations.lightning import DitherCallback

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")
VALIDATING = {"limit_val_batches": 1, "val_check_interval": 1}


def fit(module, steps=8, *callbacks, shuffle=False, resume=None, **settings):
    trainer = make_trainer(steps, *callbacks, **settings)
    validation = loader() if trainer.limit_val_batches else None
    trainer.fit(module, loader(shuffle=shuffle), validation, ckpt_path=resume, weights_only=True)
    return trainer


def short(method, **changes):
    return Module(method, **SHORT[method] | changes)


def halving(step):
    return 0.5 ** (step // 3)


@pytest.mark.slow
@each_method
def test_the_posterior_is_the_exact_one(method):
    """With a short last group, validation between the steps, and a pretrained module's eval mode."""
    rates = (lambda step: 1 - step / problem.steps_for(method)) if method in ("map", "bbb") else None
    module = Module(method, trained="net", rates=rates)
    module.net.eval()
    settings = {"accumulate_grad_batches": 2, "limit_val_batches": 1, "check_val_every_n_epoch": 25}
    trainer = fit(module, problem.steps_for(method), shuffle=True, **settings)
    problem.assert_exact_posterior(method, *moments(trainer.optimizers[0]))


@each_method
def test_accumulation_clipping_a_scheduler_and_validation_match_ones_own_loop(method):
    trainer = fit(
        short(method, rates=halving), accumulate_grad_batches=2, gradient_clip_val=2.0, **VALIDATING
    )
    assert_close(moments(trainer.optimizers[0]), own_loop(method, 8, group=2, rates=halving, max_grad_norm=2))
    assert trainer.optimizers[0].clipped_fraction == 1 and trainer.gradient_clip_val == 2


@pytest.mark.parametrize("method", ["bbb", "sghmc"])
def test_the_optimizer_alone_is_enough_when_no_setting_does_harm(method):
    trainer = fit(short(method), dithers=False, accumulate_grad_batches=3, **VALIDATING)
    assert_close(moments(trainer.optimizers[0]), own_loop(method, 8, group=3))


def test_a_short_last_group_is_let_through_if_it_loses_under_a_hundredth():
    def run(batches):
        data = DataLoader([(X, problem.Y)] * batches, batch_size=None)
        make_trainer(1, dithers=False, accumulate_grad_batches=2).fit(short("bbb"), data)

    run(101)
    with pytest.raises(InputError, match="only 1 of the 99 batches"):
        run(99)


def test_a_module_in_eval_mode_trains_on_one_draw_a_step_and_keeps_its_mode():
    trainer = fit(module := short("bbb", dropout=0.5).eval(), 2, accumulate_grad_batches=3, **VALIDATING)
    assert not any(part.training for part in module.modules())
    optimizer = problem.build("bbb", model := problem.Regressions().eval())
    for _ in range(2):
        optimizer.zero_grad()
        with optimizer.sampled():
            problem.nll(model(X), problem.Y).backward()
        optimizer.step()
    assert_close(moments(trainer.optimizers[0]), moments(optimizer))


@pytest.mark.parametrize(("dithers", "training"), [(False, True), (True, True), (True, False)])
def test_between_batches_the_module_holds_the_mean_and_edits_last(dithers, training):
    editor = problem.Editor()
    editing = LambdaCallback(on_train_batch_end=lambda _trainer, module, *_: editor.edit(module))
    module = short("bbb", lr=0.0).train(training)
    trainer = fit(module, 2, editing, dithers=dithers, accumulate_grad_batches=3, **VALIDATING)
    assert editor.edits == 6 and (moments(trainer.optimizers[0])[0] == 6).all()


def test_the_other_package_name_takes_the_same_callback():
    class Other(Steps, pytorch_lightning.LightningModule):
        pass

    settings = QUIET | {"max_steps": 4, "enable_checkpointing": False, "accumulate_grad_batches": 2}
    with pytest.raises(InputError, match="accumulate_grad_batches"):
        pytorch_lightning.Trainer(**settings).fit(Other("bbb"), loader())
    trainer = pytorch_lightning.Trainer(callbacks=[DitherCallback()], **settings)
    trainer.fit(Other("bbb"), loader())
    assert_close(moments(trainer.optimizers[0]), own_loop("bbb", 4, group=2))


def test_a_grad_scaler_changes_nothing():
    runs = []
    for scale in 1.0, 64.0:
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))
        trainer = fit(short("bbb"), plugins=[plugin], accumulate_grad_batches=2, gradient_clip_val=2.0)
        runs.append(moments(trainer.optimizers[0]))
    assert trainer.optimizers[0].steps == 8
    assert_close(*runs)


@pytest.mark.slow
def test_a_compiled_module_matches_ones_own_loop():
    torch.compiler.reset()
    trainer = fit(torch.compile(short("bbb"), backend="eager"), accumulate_grad_batches=2, **VALIDATING)
    assert_close(moments(trainer.optimizers[0]), own_loop("bbb", 8, group=2))


def test_a_search_for_the_rate_leaves_no_trace(tmp_path):
    module, trainer = short("bbb"), make_trainer(8, accumulate_grad_batches=2, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(module, loader(), num_training=4, update_attr=False)
    trainer.fit(module, loader())
    assert_close(moments(trainer.optimizers[0]), own_loop("bbb", 8, group=2))


def test_manual_optimisation_is_left_to_the_module():
    class Manual(Module):
        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, index))
            self.optimizers().step()

    (module := Manual("bbb")).automatic_optimization = False
    assert_close(moments(fit(module).optimizers[0]), own_loop("bbb", 8))


def test_steps_that_call_no_module_still_see_a_draw_or_the_mean():
    is_mean = {"training": [], "validation": []}

    class Bare(Module):
        def note(self, stage):
            is_mean[stage].append(torch.equal(self.net.linear.weight, self.state_dict()["net.linear.weight"]))

        def training_step(self, batch, index):
            self.note("training")
            return problem.nll(batch[0] @ self.net.linear.weight.T, batch[1])

        def validation_step(self, batch, index):
            self.note("validation")

    with pytest.raises(StateError, match="without calling the module"):
        fit(Bare("bbb"), 3, dithers=False)
    is_mean["training"].clear()
    trainer = fit(module := Bare("bbb"), 3, **VALIDATING)
    assert is_mean == {"training": [False] * 3, "validation": [True] * 4}
    assert_close(module.net.linear.weight, moments(trainer.optimizers[0])[0])


@each_method
def test_a_checkpoint_holds_the_mean_and_resumes_exactly_with_shuffling_and_dropout(method, tmp_path):
    def run(resume=None):
        # Lightning saves at either of two moments, and resumes differently from each.
        saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end="sg" in method)
        module = short(method, dropout=0.2, rates=halving, seed=None)
        return fit(module, 9, saving, shuffle=True, resume=resume, limit_val_batches=1)

    whole, resumed = run(), run(tmp_path / "step=3.ckpt")
    assert_identical(moments(resumed.optimizers[0]), moments(whole.optimizers[0]))
    saved = torch.load(tmp_path / "step=9.ckpt", weights_only=True)["state_dict"]["net.linear.weight"]
    assert_close(X @ saved.T, whole.lightning_module.eval()(X))


@pytest.mark.parametrize("method", ["bbb", "sghmc"])
def test_the_optimizer_alone_resumes_exactly_given_the_same_batches(method, tmp_path):
    def run(resume=None):
        saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
        return moments(
            fit(short(method), -1, saving, resume=resume, dithers=False, max_epochs=3).optimizers[0]
        )

    assert_identical(run(), run(tmp_path / "step=3.ckpt"))


@pytest.mark.parametrize(
    ("saving", "step", "first_batches"),
    [({}, 3, [0, 0, 1, 2]), ({"every_n_train_steps": 1}, 4, [0, 1, 0, 1])],
    ids=["max_steps without validation", "inside an epoch"],
)
def test_where_lightning_resumes_with_other_batches_the_optimizer_is_still_exact(
    saving, step, first_batches, tmp_path
):
    class Noting(Module):
        def training_step(self, batch, index):
            seen.append(X.tolist().index(batch[0][0].tolist()) // problem.BATCH)
            return super().training_step(batch, index)

    seen = []
    fit(Noting("bbb"), step + 1, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving))
    del seen[step:]
    resumed = fit(Noting("bbb"), step + 4, resume=tmp_path / f"step={step}.ckpt")
    assert seen[step:] == first_batches
    optimizer = problem.build("bbb", model := problem.Regressions())
    for batch in seen:
        optimizer.zero_grad()
        problem.nll(model(X.split(problem.BATCH)[batch]), problem.Y.split(problem.BATCH)[batch]).backward()
        optimizer.step()
    assert_close(moments(resumed.optimizers[0]), moments(optimizer))


@pytest.mark.parametrize("method", ["bbb", "sghmc"])
def test_a_checkpoint_alone_gives_the_posterior_and_its_verdict(method, tmp_path):
    def module():
        return short(method, prior=dither.priors.Hierarchical(center="current"))

    trainer = fit(module(), 9, saving := ModelCheckpoint(tmp_path), gradient_clip_val=2.0)
    saved = torch.load(saving.best_model_path, weights_only=True)
    (twin := module()).load_state_dict(saved["state_dict"])
    optimizer = twin.configure_optimizers()
    optimizer.load_state_dict(saved["optimizer_states"][0])
    assert_identical(moments(optimizer), moments(trainer.optimizers[0]))
    expected, found = (str(one.posterior().diagnose()) for one in (trainer.optimizers[0], optimizer))
    assert found == expected and "shortened 100% of the steps" in found


def test_a_learned_likelihood_is_saved_with_the_module_or_refused(tmp_path):
    class Noisy(Module):
        def training_step(self, batch, index):
            return self.changes["likelihood"].nll(self.net(batch[0]), batch[1])

    def module(*, inside=True):
        made = Noisy("bbb", likelihood=dither.likelihoods.Gaussian())
        made.likelihood = made.changes["likelihood"] if inside else None
        return made

    whole = fit(module(), -1, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1), max_epochs=2)
    resumed = fit(module(), -1, ModelCheckpoint(tmp_path), resume=tmp_path / "step=3.ckpt", max_epochs=2)
    assert_identical(*(one.optimizers[0].posterior().predict(X, 2).std for one in (resumed, whole)))
    with pytest.raises(InputError, match="not part of the Trainer's model"):
        fit(module(inside=False))

    # A new module's noise level has no shape yet.
    (posterior := whole.optimizers[0].posterior()).save(tmp_path / "posterior")
    loaded = dither.load(tmp_path / "posterior", new := module())
    assert_identical(loaded.predict(X, 2).std, posterior.predict(X, 2).std)
    assert not new.likelihood.log_std.numel()
    going_on = problem.build("bbb", new, likelihood=new.likelihood, start=loaded)
    assert_identical(going_on.likelihood.std, loaded.likelihood.std)


def best_of(folder, **options):
    return ModelCheckpoint(folder, monitor="score", **options)


@each_method
def test_loading_the_best_checkpoint_gives_its_posterior(method, tmp_path):
    early = {"burn_in": 2} if SHORT[method] else {}
    trainer = fit(short(method, **early), 6, best_of(tmp_path), **VALIDATING)
    trainer.validate(dataloaders=loader(), ckpt_path="best", verbose=False, weights_only=True)
    assert_close(moments(trainer.optimizers[0]), own_loop(method, 3, **early))


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_testing_and_predicting_load_the_best_posterior_too(stage, tmp_path):
    class Scored(Module):
        def test_step(self, batch, index):
            pass

        def predict_step(self, batch, index):
            return self(batch[0])

    trainer = fit(Scored("bbb"), 6, best_of(tmp_path), **VALIDATING)
    getattr(trainer, stage)(dataloaders=loader(), ckpt_path="best", weights_only=True)
    assert_close(moments(trainer.optimizers[0]), own_loop("bbb", 3))


@pytest.mark.parametrize(("dithers", "weights_only"), [(False, False), (True, True)])
def test_the_best_weights_are_never_mixed_with_the_last_spread(dithers, weights_only, tmp_path):
    saving = best_of(tmp_path, save_weights_only=weights_only)
    trainer = fit(short("bbb"), 6, saving, dithers=dithers, **VALIDATING)
    trainer.validate(dataloaders=loader(), ckpt_path="best", verbose=False)
    with pytest.raises(StateError, match="mix two steps"):
        trainer.optimizers[0].posterior()
    if not weights_only:
        trainer.optimizers[0].load_state_dict(torch.load(saving.best_model_path)["optimizer_states"][0])
        assert_close(moments(trainer.optimizers[0]), own_loop("bbb", 3))


def test_loading_the_last_checkpoint_mixes_nothing(tmp_path):
    trainer = fit(short("bbb"), 3, best_of(tmp_path), dithers=False, **VALIDATING)
    trainer.validate(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert_close(moments(trainer.optimizers[0]), own_loop("bbb", 3))


def test_a_best_checkpoint_from_burn_in_does_not_cost_the_draws(tmp_path):
    trainer = fit(short("sghmc"), 8, best_of(tmp_path), **VALIDATING)
    with pytest.warns(DitherWarning, match="step 3, before the sampler's first draw"):
        trainer.validate(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert_close(moments(trainer.optimizers[0]), own_loop("sghmc", 8))


@pytest.mark.parametrize("method", ["bbb", "sghmc"])
def test_a_posterior_and_a_copy_leave_the_trainer_behind(method, tmp_path):
    trainer = fit(module := short(method))
    posterior, twin, alive = trainer.optimizers[0].posterior(), copy.deepcopy(module), weakref.ref(trainer)
    assert b"Trainer" not in pickle.dumps(posterior) and b"dither" not in pickle.dumps(twin)
    del trainer, module
    gc.collect()
    assert alive() is None
    posterior.save(tmp_path / "posterior")
    assert_close(dither.load(tmp_path / "posterior", short(method)).outputs(X, 2), posterior.outputs(X, 2))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gradient_clip_val": 0.5}, r"(?s)gradient_clip_val=0.5.*DitherCallback"),
        ({"accumulate_grad_batches": 2}, r"(?s)only 1 of the 3 batches.*DitherCallback"),
    ],
)
def test_a_forgotten_callback_is_noticed_before_anything_moves(settings, cause):
    with pytest.raises(InputError, match=cause):
        fit(module := short("sghmc", trained="net"), dithers=False, **settings)
    assert not module.net.linear.weight.any()


def test_eval_mode_without_the_callback_is_refused():
    with pytest.raises(StateError, match="eval mode"):
        fit(short("bbb").eval(), dithers=False)


@pytest.mark.parametrize("dithers", [False, True])
def test_what_cannot_be_put_right_is_refused(dithers):
    with pytest.raises(InputError, match='Clip by "norm"'):
        fit(short("bbb"), dithers=dithers, gradient_clip_val=1.0, gradient_clip_algorithm="value")
    for averaging in WeightAveraging(), StochasticWeightAveraging(0.01):
        with pytest.raises(InputError, match="WeightAveraging replaces the weights"):
            fit(short("bbb"), -1, averaging, dithers=dithers, max_epochs=5)
    assert fit(short("map"), 2, WeightAveraging(), dithers=dithers).optimizers[0].steps == 2


@pytest.mark.parametrize("dithers", [False, True])
@pytest.mark.parametrize("name", ["DeepSpeed", "FSDP", "ModelParallel", "XLA", "SingleDeviceXLA"])
def test_other_strategies_are_refused(name, dithers):
    """They need hardware of their own, so the Trainer only seems to have one when dither looks."""

    class Pretending(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            kind = getattr(strategies, f"{name}Strategy")
            strategy = kind.__new__(kind)
            # DeepSpeed shows its own wrapper in the optimizer's place.
            strategy._optimizers = [
                SimpleNamespace(optimizer=optimizer) if name == "DeepSpeed" else optimizer
            ]
            seeming = mock.patch.object(self.trainer._accelerator_connector, "strategy", strategy)
            owner, method = (
                (DitherCallback, "on_fit_start") if dithers else (optimizer.trainer_watch, "before_step")
            )
            patches.enter_context(mock.patch.object(owner, method, seeming(getattr(owner, method))))
            return optimizer

    with contextlib.ExitStack() as patches, pytest.raises(InputError, match=f"with DDP, got {name}Strategy"):
        fit(Pretending("bbb"), 1, dithers=dithers)


def test_clipping_in_ones_own_code_gets_a_warning():
    class Clipping(Module):
        def configure_gradient_clipping(self, optimizer, *_settings, **_named):
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    with pytest.warns(DitherWarning, match="looks clipped outside"):
        fit(Clipping("bbb"), 12)


def test_two_thresholds_or_another_optimizer_are_refused():
    class Plain(Module):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    with pytest.raises(InputError, match="Keep one of them"):
        fit(short("bbb", max_grad_norm=3.0), gradient_clip_val=1.0)
    with pytest.raises(InputError, match="but it has Adam"):
        fit(Plain("bbb"))


def test_an_optimizer_that_merely_runs_inside_a_trainer_is_left_alone():
    class Nested(Module):
        def on_train_start(self):
            self.inner = own_loop("bbb", 2)

    fit(module := Nested("bbb"), 1, accumulate_grad_batches=2)
    assert_identical(module.inner, own_loop("bbb", 2))
