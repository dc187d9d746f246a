"""The forms in which Hugging Face users have their data."""

import pytest
import torch
from pretrained import models
from torch.utils import data as td

import dither
from dither._posterior._posterior import parts_of
from dither.errors import InputError
from dither.priors import Hierarchical

FIT = {"likelihood": "categorical", "method": "map", "epochs": 2, "progress": False, "seed": 0}


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    model, records = models.text_model(), models.sentences(7)
    options = FIT | {"method": "bbb", "params": "classifier", "init_std": 0.3}
    return dither.fit(model, models.padded(records), **options), records


def as_records(batch):
    lists = {name: value.tolist() for name, value in batch.items()}
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


FORMS = {
    "encoding": lambda batch: batch,
    "lists": lambda batch: {name: value.tolist() for name, value in batch.items()},
    "records": as_records,
    "dataset": lambda batch: td.StackDataset(**batch),
    "loader": lambda batch: td.DataLoader(td.StackDataset(**batch), batch_size=8),
}


@pytest.mark.parametrize("params", ["classifier", None])
@pytest.mark.parametrize("form", FORMS)
def test_fit_takes_each_form(form, params):
    model = models.text_model(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
    batch = models.padded(models.sentences(7))
    expected = dither.fit(model, (models.without_labels(batch), batch["labels"]), params=params, **FIT)
    found = dither.fit(model, FORMS[form](batch), params=params, **FIT)
    torch.testing.assert_close(found.mean, expected.mean)


@pytest.mark.parametrize("form", [*FORMS, "ragged"])
def test_predict_takes_each_form_with_or_without_labels(fitted, form):
    posterior, records = fitted
    batch, state = models.padded(records), torch.get_rng_state()
    expected = posterior.predict(models.without_labels(batch)).probs
    if form == "ragged":
        forms = [td.DataLoader(records, batch_size=3, collate_fn=models.padded)]
    else:
        forms = [FORMS[form](batch), FORMS[form](models.without_labels(batch))]
    for x in forms:
        torch.testing.assert_close(posterior.predict(x, batch_size=4).probs, expected)
    assert torch.equal(state, torch.get_rng_state())


def test_the_dict_that_was_fitted_serves_a_model_that_takes_no_labels():
    data = {"input": torch.randn(5, 2), "labels": torch.arange(5) % 2}
    posterior = dither.fit(torch.nn.Linear(2, 2), data, **FIT)
    assert torch.equal(posterior.outputs(data), posterior.outputs(data["input"]))


def test_what_cannot_be_predicted_says_why(fitted):
    posterior, records = fitted
    for x, message in (
        (td.DataLoader(records, shuffle=True, collate_fn=models.padded), "shuffle=False"),
        (records, "collate_fn pads"),
        ({"input_ids": [[2, 3], [4]]}, "from 1 to 2 entries"),
        (td.DataLoader([]), "no rows"),
    ):
        with pytest.raises(InputError, match=message):
            posterior.predict(x)


def test_outputs_for_each_token_need_one_length():
    model = models.text_model("Bert", "TokenClassification")
    posterior = dither.BayesByBackprop(model, num_data=9, params="classifier").posterior()
    records = [{"input_ids": [2] * length, "labels": 0} for length in (2, 3)]
    with pytest.raises(InputError, match=r"\(2, 3\) in one batch and \(3, 3\) in another"):
        posterior.outputs(td.DataLoader(records, collate_fn=models.padded))


def test_a_model_that_returns_tuples_and_one_without_logits():
    model, batch = models.text_model(), models.padded(models.sentences(4))
    expected = dither.fit(model, batch, **FIT)
    model.config.return_dict = False
    torch.testing.assert_close(dither.fit(model, batch, **FIT).outputs(batch), expected.outputs(batch))
    with pytest.raises(InputError, match="last_hidden_state"):
        dither.fit(models.text_model().distilbert, batch, **FIT)


def test_a_language_model_is_not_taught_to_copy():
    model, batch = models.text_model("GPT2", "LMHeadModel"), models.padded(models.sentences(4, 12))
    batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)
    with pytest.raises(InputError, match="shift them"):
        dither.fit(model, batch, **FIT)
    total = model(**batch).loss * (batch["labels"][:, 1:] >= 0).sum()
    batch["labels"] = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    posterior = dither.fit(model, batch, **FIT | {"lr": 0.0})
    torch.testing.assert_close(-posterior.predict(batch).log_prob(batch["labels"]).sum(), total)


def test_the_assessment_covers_batches_of_every_length():
    records = sorted(models.sentences(12), key=lambda one: len(one["input_ids"]))
    posterior = dither.fit(models.text_model(), td.DataLoader(records, 3, collate_fn=models.padded), **FIT)
    assert parts_of(posterior).record["assessment"]["training"]["rows"] == 12


@pytest.mark.parametrize("method", ["bbb", "sghmc"])
def test_lora_adapters_alone_are_trained_and_saved(method, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"], lora_dropout=0.1)
    model, batch = peft.get_peft_model(models.text_model(), config), models.padded(models.sentences(8))
    options = FIT | {"method": method, "epochs": 30, "prior": Hierarchical(center="current")}
    posterior = dither.fit(model, batch, **options)
    assert set(posterior.mean) == {name for name, value in model.named_parameters() if value.requires_grad}
    assert all(value.any() for name, value in posterior.mean.items() if "lora_B" in name)
    assert posterior.history[-1]["nll"] < posterior.history[0]["nll"]
    posterior.save(tmp_path / "file")
    assert torch.equal(dither.load(tmp_path / "file", model).outputs(batch), posterior.outputs(batch))
    assert posterior.predict(batch).epistemic.min() > 0
