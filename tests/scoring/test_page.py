import base64
import re
import warnings
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from dither import _drawing
from dither._posterior._posterior import parts_of
from dither._reading._files._table import Table
from dither._study._study import prepare
from dither._study.report._page import _mixing, page
from dither._study.scoring._effects import partial_dependence
from dither._study.scoring._fitting import fitted, trial
from dither._study.scoring._traces import traces
from dither._traits import Traits

SETTINGS = {"effort": 0.1, "chains": 2, "random_state": 0}


class Page(HTMLParser):
    def __init__(self, study, model, evaluation):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(page(study, model, evaluation, source="<i>table</i>", warnings=["<u>Careful</u>"]))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def figures(self):
        """The pieces of text in each."""
        images = [address.partition("base64,")[2] for address in self.addresses if "image/svg" in address]
        return [set(ElementTree.fromstring(base64.b64decode(image)).itertext()) for image in images]


def study_of(target, rows=200, **columns):
    random = np.random.default_rng(0)
    dose, group = random.uniform(100, 200, rows), random.integers(3, size=rows)
    response = 5000 + 10 * dose + 300 * group + random.normal(0, 30, rows)
    frame = pd.DataFrame({"dose": dose} | {name: np.array(levels)[group] for name, levels in columns.items()})
    return prepare(Table(frame.assign(y=target(response)), []), "y")


@pytest.fixture(scope="module")
def regression():
    study = study_of(lambda response: response, group=["a", "b", "NA"])
    return study, fitted(study, SETTINGS), trial(study, SETTINGS)


def test_the_page_has_every_part_and_needs_no_other_file(regression):
    found = Page(*regression)
    for part in (
        "better than a constant",
        "Calibration",
        "Predicted against actual",
        "dose",
        "R-hat",
        f"distribution: {regression[1].distribution_}",
        "Careful",
    ):
        assert part in found.text
    assert len(found.figures) == 6
    assert all(address.startswith("data:") for address in found.addresses)
    assert "url(" not in found.text
    assert "@import" not in found.text


@pytest.mark.parametrize(
    ("r_hats", "bound", "agree"),
    [((1.08, 1.0), 1.1, True), ((1.08, 1.0), 1.05, False), ((1.0, 1.2), 1.1, False)],
)
def test_the_chains_agree_only_by_the_bound_of_the_diagnosis(r_hats, bound, agree):
    measures = {"r_hat": r_hats[0], "log_likelihood_r_hat": r_hats[1], "r_hat_bound": bound, "ess": 500}
    assert ("agree well" in _mixing(Traits("new", "New", "draws"), measures)) == agree


def test_the_page_gives_no_advice_that_the_command_cannot_follow(regression):
    problems = regression[1].diagnose().unconverged
    assert "epochs" in " ".join(problems)
    text = Page(*regression).text
    assert problems[0][:20] in text
    assert not re.search(r"epochs|burn_in|max_draws|\blr\b|add chains", text)


@pytest.mark.filterwarnings("ignore:The fit has not learned")
def test_a_rare_class_is_shown_by_how_well_it_is_found():
    study = study_of(lambda response: np.where(response > 7300, "bought", "passed"), group=["a", "b", "c"])
    found = Page(study, fitted(study, SETTINGS), trial(study, SETTINGS))
    assert "Finding the rare class" in found.text
    assert "The probability of 'bought'" in found.text
    assert "a lift of" in found.text


@pytest.mark.parametrize(("spread", "scale"), [(0.1, "linear"), (2, "symlog")])
def test_a_long_tail_does_not_squeeze_the_other_rows_into_a_corner(spread, scale):
    actual, axes = np.append(0, np.random.default_rng(0).lognormal(3, spread, 200)), Figure().subplots()
    _drawing.predicted_against_actual(axes, actual, actual + 1, actual / 2, 2 * actual)
    assert (axes.get_xscale(), axes.get_yscale()) == (scale, scale)
    assert axes.get_xlim()[0] <= 0 < actual.max() <= axes.get_xlim()[1]


def test_names_stay_text_in_the_page_and_in_its_figures():
    levels, labels = ["$\\nosuch$", "東京", "<b>&"], np.array(["$a_b_c$", "<b>да</b>"])
    study = study_of(lambda response: labels[1 * (response > 6800)], **{"<script>x</script>": levels})
    model, evaluation = fitted(study, SETTINGS), trial(study, SETTINGS)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = Page(study, model, evaluation)
    assert not found.tags & {"script", "b", "i", "u"}
    assert "<script>x</script>" in found.text
    assert {*levels, *labels} <= set().union(*found.figures)


def test_effects_are_in_the_users_units(regression):
    study, model, _ = regression
    dose, group = partial_dependence(model, study.inputs, list(model._encoder.columns), [])
    assert 100 < dose.grid[0] < 110 < 190 < dose.grid[-1] < 200
    np.testing.assert_allclose(dose.mean[:, 0], 5300 + 10 * dose.grid, atol=120)
    assert group.grid.tolist() == ["a", "b", "(missing)"]
    np.testing.assert_allclose(np.diff(group.mean[:, 0]), 300, atol=60)
    assert ((dose.lower < dose.mean) & (dose.mean < dose.upper)).all()


def test_the_traces_average_to_the_prediction(regression):
    study, model, _ = regression
    found = traces(model, study.inputs, study.y)
    assert [len(chain) for chain in found.nll] == [chain.size for chain in parts_of(model.posterior_).chains]
    assert np.concatenate(found.prediction).mean() == pytest.approx(
        model.predict(study.inputs.loc[[found.row]])[0], abs=5
    )


def test_dates_times_and_many_classes_are_drawn():
    moments = pd.Series(pd.date_range("2022-01-01", periods=240, freq="77h"))
    frame = pd.DataFrame({"day": moments.dt.strftime("%d/%m/%Y"), "time": moments.dt.strftime("%H:%M")})
    frame["y"] = (moments.dt.hour // 4).astype(str) + moments.dt.year.astype(str) + "x"
    study = prepare(Table(frame, []), "y")
    found = Page(study, fitted(study, SETTINGS), trial(study, SETTINGS))
    assert "the commonest of 18 classes" in found.text
    assert {"(others)", "hour of the day", "2023"} <= set().union(*found.figures)


@pytest.mark.filterwarnings("ignore:The fit is no better")
@pytest.mark.parametrize(
    ("method", "words", "figures"),
    [("sgld", "Each chain", 3), ("bbb", "no chains", 1), ("map", "no chains", 1)],
)
def test_every_method_gets_a_page_even_with_no_held_out_rows(method, words, figures):
    study = study_of(lambda response: response, rows=20)
    found = Page(study, fitted(study, SETTINGS | {"method": method}), None)
    assert "Not checked on held-out rows" in found.text
    assert words in found.text
    assert len(found.figures) == figures
