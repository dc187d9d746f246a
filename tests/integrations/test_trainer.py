import copy
import gc
import os
import pickle
import warnings
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.state import AcceleratorState
from integrations import problem
from integrations.problem import SHORT, Regressions, X, each_method, moments, own_loop
from integrations.trainer_run import arguments, make_trainer
from optim.methods import assert_identical
from safetensors.torch import load_file
from torch.testing import assert_close

import dither
from dither.errors import DitherWarning, InputError, StateError
from dither.integrations import _trainers
from dither.integrations._loss_scale import watch_loss_scale

IN_ORDER = {"train_sampling_strategy": "sequential"}
HARMLESS = {"max_grad_norm": 0, "lr_scheduler_type": "constant"}
EVERY_STEP = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
BEST = EVERY_STEP | {"load_best_model_at_end": True, "metric_for_best_model": "score"}
TOKENS = torch.randint(1, 20, (12, 6), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each train() collects garbage, and going through the libraries' objects takes longer than the run."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def start(tmp_path):
    """Gives a Trainer and its optimizer, with settings for TrainingArguments."""

    def start(method, steps=8, *, model=None, changes=None, others=None, **settings):
        model = Regressions() if model is None else model
        optimizer = problem.build(method, model, **SHORT[method] | (changes or {}))
        args = arguments(tmp_path, steps, **settings)
        return make_trainer(model, optimizer, args, **others or {}), optimizer

    return start


def trained(trainer, optimizer, **options):
    trainer.train(**options)
    return moments(optimizer)


def scores(*values):
    """For `compute_metrics`: these at the first evaluations, and then 0."""
    remaining = iter(values)
    return {"compute_metrics": lambda _: {"score": next(remaining, 0)}}


def classifier(
    kind=transformers.DistilBertForSequenceClassification, labels=lambda row: row[0] % 2, **changes
):
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=8, n_layers=1, n_heads=2, hidden_dim=8, max_position_embeddings=8, **changes
    )
    config.dropout = config.attention_dropout = config.seq_classif_dropout = 0.0
    data = [{"input_ids": row, "labels": labels(row)} for row in TOKENS]
    return kind(config).eval(), data


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    config.tie_word_embeddings = True
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(6) > 2 + index % 4, -100)}
        for index, row in enumerate(TOKENS)
    ]
    return transformers.LlamaForCausalLM(config).eval(), data


@pytest.mark.slow
@each_method
def test_the_posterior_is_the_exact_one(method, tmp_path):
    """At the default clipping and decay, with a short last group and a model that ignores the count."""
    optimizer = problem.build(method, model := Regressions().eval())
    settings = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 50}
    trainer = make_trainer(model, optimizer, arguments(tmp_path, problem.steps_for(method), **settings))
    problem.assert_exact_posterior(method, *trained(trainer, optimizer))


@each_method
def test_the_defaults_with_accumulation_and_evaluation_match_ones_own_loop(method, start):
    def rates(step):
        return step / 2 if step < 2 else 1 if SHORT[method] else (8 - step) / 6

    settings = {"gradient_accumulation_steps": 2, "warmup_steps": 2, "eval_on_start": True}
    trainer, optimizer = start(method, **settings, **IN_ORDER, **EVERY_STEP)
    assert_close(trained(trainer, optimizer), own_loop(method, 8, group=2, rates=rates))
    assert trainer.args.max_grad_norm == 1 and "compute_loss" not in vars(trainer)


def test_between_batches_the_model_holds_the_mean_and_edits_last(start):
    class Editing(problem.Editor, transformers.TrainerCallback):
        def on_step_end(self, *_arguments, model, **_others):
            self.edit(model)

        on_substep_end = on_step_end

    trainer, optimizer = start("bbb", 2, changes={"lr": 0.0}, gradient_accumulation_steps=3)
    trainer.add_callback(editor := Editing())
    assert (trained(trainer, optimizer)[0] == 6).all() and editor.edits == 6


def test_a_chosen_threshold_moves_inside_even_after_a_run_that_failed(start):
    trainer, optimizer = start("sghmc", max_grad_norm=2.0, **IN_ORDER)
    trainer.compute_loss = lambda *_, **__: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    optimizer = problem.build("sghmc", model := Regressions(), **SHORT["sghmc"])
    again = make_trainer(model, optimizer, trainer.args)
    assert_close(trained(again, optimizer), own_loop("sghmc", 8, max_grad_norm=2.0))


def test_the_optimizers_own_threshold_holds_unless_the_trainer_has_another(start):
    own = {"max_grad_norm": 1.0}
    assert_close(trained(*start("sgld", changes=own, **IN_ORDER)), own_loop("sgld", 8, **own))
    with pytest.raises(InputError, match="Keep one of them"):
        trained(*start("sgld", changes=own, max_grad_norm=2.0))


def test_a_chosen_scheduler_or_schedule_is_followed(start):
    for dithers in False, True:
        trainer, optimizer = start("sgld", others={"dithers": dithers}, max_grad_norm=0, **IN_ORDER)
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
        assert_close(trained(trainer, optimizer), own_loop("sgld", 8, rates=lambda step: 0.8**step))
    schedule = {"lr": dither.schedules.Polynomial(0.1)}
    assert_close(trained(*start("sgld", changes=schedule, **IN_ORDER)), own_loop("sgld", 8, **schedule))


@pytest.mark.parametrize("method", ["bbb", "sghmc"])
def test_the_optimizer_alone_is_enough_when_no_setting_does_harm(method, start, tmp_path):
    settings = {"others": {"dithers": False}, "save_strategy": "steps", "save_steps": 4} | HARMLESS | IN_ORDER
    assert_close(whole := trained(*start(method, **settings)), own_loop(method, 8))
    resumed = trained(*start(method, **settings), resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_identical(resumed, whole)


def test_the_best_point_needs_no_callback(start):
    others = {"dithers": False} | scores(0, 1)
    assert_close(trained(*start("map", 4, others=others, **BEST, **HARMLESS, **IN_ORDER)), own_loop("map", 2))


@pytest.mark.parametrize("make", [classifier, language_model])
def test_a_real_models_accumulated_gradient_is_the_mean(make, start):
    """DistilBERT ignores num_items_in_batch, and Llama divides by it. At T = 0, a step shows the gradient."""
    model, data = make()
    batch = transformers.default_data_collator(data)
    (twin := copy.deepcopy(model))(**batch).loss.backward()
    changes = {"lr": 1.0, "temperature": 0, "prior": dither.priors.Flat(), "num_data": 100}
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 5}
    start("sgld", 1, model=model, changes=changes, others={"data": data}, **settings)[0].train()
    assert_close(list(model.parameters()), [weights - weights.grad for weights in twin.parameters()])


def with_adapters(model, data):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_lin"])), data


def tagger():
    return classifier(transformers.DistilBertForTokenClassification, lambda row: row % 2)


ROWS_WARNING = "num_data is the number of rows, 12"
# Only the first of these divides its loss by num_items_in_batch.
LOSSES = {
    "next token": (language_model, ROWS_WARNING),
    "masked token": (lambda: classifier(transformers.DistilBertForMaskedLM, lambda row: row), ROWS_WARNING),
    "tags": (tagger, ROWS_WARNING),
    "tags with adapters": (lambda: with_adapters(*tagger()), ROWS_WARNING),
    "several labels": (lambda: classifier(labels=lambda row: row[:2] % 2.0), ROWS_WARNING),
    "regression": (lambda: classifier(labels=lambda row: row[0] / 20, num_labels=1), "mean squared error"),
    "one label": (classifier, None),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_built_in_loss_that_is_not_the_mean_nll_of_num_data_terms_gets_a_warning(loss, start):
    (model, data), cause = LOSSES[loss][0](), LOSSES[loss][1]
    for num_data in len(data), TOKENS.numel():
        trainer, _ = start("bbb", 2, model=model, changes={"num_data": num_data}, others={"data": data})
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.train()
        found = [str(one.message) for one in caught if one.category is DitherWarning]
        expected = cause is not None and (cause != ROWS_WARNING or num_data == len(data))
        assert [cause in text for text in found] == [True] * expected


@pytest.mark.usefixtures("_fresh_accelerate")
def test_a_language_model_resumes_under_autocast_with_recomputation_and_a_centred_prior(start, tmp_path):
    """Its embedding is tied, and a checkpoint is written while the weights hold a draw."""

    def run(recomputes, **options):
        torch.manual_seed(0)
        model, data = language_model()
        changes = {"prior": dither.priors.Hierarchical(center="current")}
        settings = {"save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": recomputes}
        trainer, optimizer = start(
            "bbb", 4, model=model, changes=changes, others={"data": data}, bf16=True, **settings
        )
        trainer.train(**options)
        assert all(state["had_gradient"] for state in optimizer.state.values())
        return optimizer.posterior().mean, optimizer.posterior().std

    whole = run(False)
    assert_identical(run(True, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_identical({name: value.data for name, value in saved.named_parameters()}, whole[0])


def test_a_loss_of_ones_own_is_averaged_or_refused(start):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return problem.nll(model(inputs["x"]), inputs["labels"])

    def summed(outputs, labels, num_items_in_batch):
        return F.mse_loss(outputs, labels, reduction="sum") / 2 * problem.OUTPUTS / num_items_in_batch

    def mean(outputs, labels, num_items_in_batch):
        return problem.nll(outputs, labels)

    settings = {"gradient_accumulation_steps": 2, "remove_unused_columns": False} | IN_ORDER
    assert_close(trained(*start("sgld", others={"kind": Own}, **settings)), own_loop("sgld", 8, group=2))
    with pytest.warns(DitherWarning, match="number of rows"):
        run = trained(*start("sgld", others={"compute_loss_func": summed}, **settings))
    assert_close(run, own_loop("sgld", 8, group=2))
    with pytest.raises(InputError, match="compute_loss_func ignores num_items_in_batch"):
        trained(*start("sgld", others={"compute_loss_func": mean}, **settings))


def test_a_loss_function_that_is_given_no_count_is_refused_with_accumulation(start):
    class Unlabelled(Regressions):
        def forward(self, x, y):
            return super().forward(x, y)

    others = {
        "data": [{"x": x, "y": y} for x, y in zip(X, problem.Y, strict=True)],
        "compute_loss_func": lambda outputs, labels, num_items_in_batch: outputs["loss"],
    }
    assert_close(trained(*start("sgld", model=Unlabelled(), others=others, **IN_ORDER)), own_loop("sgld", 8))
    with pytest.raises(InputError, match=r"given no num_items_in_batch.*add up 2 means"):
        trained(*start("sgld", model=Unlabelled(), others=others, gradient_accumulation_steps=2))


def test_a_loss_that_would_be_divided_twice_is_refused(start):
    model, data = language_model()
    trainer, _ = start("bbb", model=model, others={"data": data}, gradient_accumulation_steps=2)
    trainer.loss_is_scaled_for_ga = False
    with pytest.raises(InputError, match="divide it by 2 again"):
        trainer.train()


def test_a_loss_that_is_declared_to_be_scaled_is_left_alone(start):
    class Own(transformers.Trainer):
        loss_is_scaled_for_ga = True

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs)["loss"] / self.current_gradient_accumulation_steps

    run = start("sgld", others={"kind": Own}, gradient_accumulation_steps=2, **IN_ORDER)
    assert_close(trained(*run), own_loop("sgld", 8, group=2))


@pytest.mark.parametrize("own", [False, True])
def test_a_loss_of_ones_own_that_forgets_the_other_processes_gets_a_warning(own, start):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs, num_items_in_batch=num_items_in_batch).loss

    model, data = language_model()
    trainer, optimizer = start(
        "bbb", model=model, others={"kind": Own if own else transformers.Trainer, "data": data}
    )
    watch_loss_scale(trainer, optimizer)
    with (
        mock.patch.object(type(trainer.args), "world_size", 2),
        mock.patch.object(type(trainer.accelerator), "num_processes", 2),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        trainer.compute_loss(
            model, transformers.default_data_collator(data), num_items_in_batch=torch.tensor(80)
        )
    assert any("all 2 processes" in str(one.message) for one in caught) == own
    assert trainer.args.average_tokens_across_devices


def test_trying_the_loss_leaves_no_trace_in_dropout_or_batch_norm(start):
    results = []
    for dithers in False, True:
        model = Regressions()
        model.dropout = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.BatchNorm1d(2))
        start("bbb", 2, model=model, others={"dithers": dithers}, **HARMLESS)[0].train()
        results.append(model.state_dict())
    assert_identical(*results)


@each_method
def test_a_checkpoint_holds_the_mean_and_resumes_exactly_with_shuffling_and_dropout(method, start, tmp_path):
    def run():
        settings = {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 2}
        return start(method, model=Regressions(dropout=0.2), changes={"seed": None}, **settings)

    trainer, optimizer = run()
    whole = trained(trainer, optimizer)
    saved = load_file(tmp_path / "checkpoint-8/model.safetensors")["linear.weight"]
    assert_close(X @ saved.T, trainer.model.eval()(X))
    assert_identical(trained(*run(), resume_from_checkpoint=str(tmp_path / "checkpoint-3")), whole)


def test_a_learned_likelihood_is_saved_with_the_model_or_refused(start, tmp_path):
    class Noisy(Regressions):
        def forward(self, x, labels=None, **_ignored):
            outputs = super().forward(x)
            return outputs if labels is None else {"loss": self.likelihood.nll(outputs, labels)}

    def spread(**options):
        (model := Noisy()).likelihood = dither.likelihoods.Gaussian()
        saving = {"save_strategy": "steps", "save_steps": 2}
        trainer, optimizer = start("bbb", 4, model=model, changes={"likelihood": model.likelihood}, **saving)
        trainer.train(**options)
        return optimizer.posterior().predict(X, 2).std

    assert_identical(spread(), spread(resume_from_checkpoint=str(tmp_path / "checkpoint-2")))
    with pytest.raises(InputError, match="not part of the Trainer's model"):
        trained(*start("bbb", changes={"likelihood": "gaussian"}))


def test_a_second_trainer_goes_on_with_the_optimizer_and_needs_the_callback_again(start):
    trainer, optimizer = start("tuned_sghmc", 6, **IN_ORDER)
    trainer.train()
    assert_close(trained(trainer, optimizer), own_loop("tuned_sghmc", 12))
    with pytest.raises(InputError, match="DitherCallback"):
        make_trainer(trainer.model, optimizer, trainer.args, dithers=False).train()


def test_evaluation_sees_the_mean(start):
    trainer, optimizer = start("bbb", 4, eval_strategy="steps", eval_steps=4)
    expected = problem.nll(X @ trained(trainer, optimizer)[0].T, problem.Y)
    assert trainer.state.log_history[0]["eval_loss"] == pytest.approx(float(expected), rel=1e-5)


@each_method
def test_the_best_model_comes_with_its_posterior_and_is_not_from_burn_in(method, start):
    others = scores(9 if SHORT[method] else 1, 0, 0, 0, 0, 0, 2)
    trainer, optimizer = start(method, others=others, save_total_limit=1, **BEST, **HARMLESS, **IN_ORDER)
    assert_close(trained(trainer, optimizer), own_loop(method, 7))


def test_the_best_adapter_comes_with_its_posterior(start):
    def run(steps, **settings):
        torch.manual_seed(0)
        model, data = classifier()
        config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin"])
        others = {"data": data} | scores(0, 1)
        trainer, optimizer = start(
            "bbb", steps, model=peft.get_peft_model(model, config), others=others, **HARMLESS, **settings
        )
        trainer.train()
        return optimizer.posterior().outputs({"input_ids": TOKENS}, 2)

    assert_close(run(4, **BEST), run(2))


def test_weights_loaded_by_hand_are_not_mixed_with_the_last_spread(start, tmp_path):
    trainer, optimizer = start("bbb", 4, **EVERY_STEP, **HARMLESS, **IN_ORDER)
    trainer.train()
    trainer.model.load_state_dict(load_file(tmp_path / "checkpoint-2/model.safetensors"))
    with pytest.raises(StateError, match="mix two steps"):
        optimizer.posterior()
    optimizer.load_state_dict(torch.load(tmp_path / "checkpoint-2/optimizer.pt", weights_only=True))
    assert_close(moments(optimizer), own_loop("bbb", 2))


@pytest.fixture
def _fresh_accelerate():
    """accelerate keeps its settings in the process and in the environment."""
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.usefixtures("_fresh_accelerate")
def test_the_posterior_does_not_inherit_the_mixed_precision_wrapper(start, tmp_path):
    trainer, optimizer = start("bbb", 2, bf16=True)
    trainer.train()
    assert "forward" in vars(trainer.model)
    optimizer.posterior().save(tmp_path / "posterior")
    expected = dither.load(tmp_path / "posterior", Regressions()).outputs(X, 2)
    assert_identical(pickle.loads(pickle.dumps(optimizer.posterior())).outputs(X, 2), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("_fresh_accelerate")
def test_a_compiled_model_matches_ones_own_loop(start):
    torch.compiler.reset()
    settings = {"torch_compile_backend": "eager", "gradient_accumulation_steps": 2}
    run = start("bbb", **settings, **HARMLESS, **IN_ORDER, **EVERY_STEP)
    assert_close(trained(*run), own_loop("bbb", 8, group=2))


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("bbb", {"max_grad_norm": 1.0}, "max_grad_norm=1.0 clips"),
        ("bbb", {"max_grad_norm": 2.0}, "max_grad_norm=2.0 clips"),
        ("tuned_sghmc", {"lr_scheduler_type": "linear"}, "freezes a sampler"),
        ("sgld", {"changes": {"lr": dither.schedules.Polynomial(0.1)}}, "overwrites the schedule"),
        ("bbb", EVERY_STEP | {"load_best_model_at_end": True}, "not their spread or draws"),
        ("map", {"gradient_accumulation_steps": 2}, "num_items_in_batch"),
    ],
    ids=["clipping", "threshold", "decay", "schedule", "best", "accumulation"],
)
def test_a_forgotten_callback_is_noticed_before_anything_moves(method, settings, cause, start):
    trainer, optimizer = start(method, others={"dithers": False}, **HARMLESS | settings)
    with pytest.raises(InputError, match=f"(?s){cause}.*DitherCallback"):
        trainer.train()
    assert optimizer.steps == 0


@pytest.mark.parametrize("dithers", [False, True])
def test_checkpoints_without_the_optimizer_are_refused_where_it_is_needed(dithers, start, tmp_path):
    settings = {"others": {"dithers": dithers}, "save_only_model": True} | HARMLESS
    with pytest.raises(InputError, match="save_only_model leaves that out"):
        start("bbb", **settings, **BEST)[0].train()
    start("bbb", 1, **settings, **EVERY_STEP)[0].train()
    with pytest.raises(InputError, match="resumed at step 1 from a checkpoint without"):
        start("bbb", **settings)[0].train(resume_from_checkpoint=True)


def test_a_trainer_that_would_copy_the_model_to_several_gpus_is_refused(start):
    trainer, _ = start("bbb")
    trainer.args._n_gpu = 2
    with pytest.raises(InputError, match="not with DataParallel"):
        trainer.train()


@pytest.mark.parametrize("dithers", [False, True])
@pytest.mark.parametrize("name", ["DeepSpeed", "FSDP", "XLA"])
def test_other_strategies_are_refused(name, dithers, start):
    """They need hardware of their own, so the Trainer only seems to have one when dither looks."""
    trainer, _ = start("bbb", others={"dithers": dithers}, **HARMLESS)
    seeming = (
        mock.patch.object(type(trainer.args), "device", torch.device("xla"))
        if name == "XLA"
        else mock.patch.object(trainer, f"is_{name.lower()}_enabled", True)
    )
    with (
        mock.patch.object(_trainers, "_check_transformers", seeming(_trainers._check_transformers)),
        pytest.raises(InputError, match=f"not with {name}"),
    ):
        trainer.train()


def test_the_callback_without_a_dither_optimizer_is_refused(tmp_path):
    with pytest.raises(InputError, match="but it has AdamW"):
        make_trainer(Regressions(), None, arguments(tmp_path, 1)).train()
