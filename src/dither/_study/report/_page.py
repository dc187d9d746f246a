"""The report of `dither fit`: one HTML page that needs no other file."""

from importlib import resources
from typing import Any

import jinja2

import dither
from dither._posterior import parts_of
from dither._reading import tidy
from dither._study._study import Study
from dither._study.report import _figures
from dither._study.scoring import Evaluation, judge, score_table, unchecked
from dither._traits import Traits
from dither.diagnostics import effective_draws, worst_r_hat


def page(study: Study, model: Any, evaluation: Evaluation | None, *, source: str, warnings: list[str]) -> str:
    """`model` was fitted on all rows, and `evaluation` is that of the trial fit."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: _encodable(value) if type(value) is str else value,
    )
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    shares = dict(zip(study.inputs.columns, model.feature_importances_, strict=True))
    shares = {column.name: shares[column.name] for column in model._encoder.columns if column.used}
    diagnosis, traits = model.diagnose(), parts_of(model.posterior_).traits
    return template.render(
        study=study,
        source=source,
        distribution=model.distribution_ if study.classes is None else None,
        method=traits.title,
        chains=model.posterior_.num_chains,
        seed=model.random_state,
        version=dither.__version__,
        verdict=judge(evaluation, warned=bool(study.warnings), caveats=study.caveats)
        if evaluation
        else unchecked(study.split),
        warnings=warnings,
        evaluation=evaluation,
        scores=evaluation and score_table(evaluation),
        checks=_figures.checks(evaluation) if evaluation else [],
        effects=_figures.effects(study, model),
        legend=_figures.class_legend(study),
        mixing=_mixing(traits, diagnosis.measures),
        traces=_figures.chains(study, model),
        # The advice after the first sentence names settings that the command does not have.
        unconverged=[f"{text.partition('. ')[0].rstrip('.')}." for text in diagnosis.unconverged],
        shares=shares,
    )


def _encodable(text: str) -> str:
    """A file name that is not UTF-8 holds lone surrogates."""
    return tidy(text).encode(errors="replace").decode()


def _mixing(traits: Traits, measures: dict[str, Any]) -> str:
    if traits.is_point:
        return (
            f"{traits.title} has no chains to trace: it trains each network to one set of weights. The "
            "uncertainty about the model is only the disagreement between those networks, which is usually "
            "too small."
        )
    if traits.is_density:
        return (
            f"{traits.title} has no chains to trace: it fits a distribution over the weights directly. "
            "Its uncertainty about the model tends to be narrower than a sampler's."
        )
    text = "Each chain is an independent run of the sampler, and a prediction averages the draws of all."
    if "r_hat" not in measures:
        return f"{text} The run kept too few draws to measure how well they agree; raise --effort for that."
    r_hat, bound = worst_r_hat(measures), measures["r_hat_bound"]
    figures = f"R-hat {r_hat:.2f}, about {effective_draws(measures):,.0f} effective draws"
    if r_hat <= bound:
        return f"{text} Their predictions agree well ({figures})."
    return (
        f"{text} They do not fully agree ({figures}; {bound} or less would be agreement). That is usual for "
        "a neural network: each chain explores its own good solutions, and their disagreement is part of the "
        "uncertainty shown. Another seed would give somewhat different predictions, and a higher --effort "
        "narrows that gap. Judge the model by its held-out scores."
    )
