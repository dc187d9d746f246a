"""The flag for unfamiliar rows: its false alarms against their stated rate, and its power."""

import numpy as np
import pandas as pd
import pytest
import torch
from estimators.estimators import fit, houses, regressor
from hypothesis import given, settings
from hypothesis import strategies as st

from dither import BayesianRegressor, load
from dither._estimators._familiarity import Familiarity

ERRORS = 4


def correlated(random, rows, width=8):
    x = random.normal(size=(rows, width))
    x[:, 1] = 0.95 * x[:, 0] + np.sqrt(1 - 0.95**2) * x[:, 1]
    return x


def skewed(random, rows):
    return random.lognormal(size=(rows, 4))


def clusters(random, rows):
    return random.choice([-1.0, 1.0], (rows, 2)) + 0.1 * random.normal(size=(rows, 2))


def mixed(random, rows):
    levels = np.eye(5)[random.choice(5, rows, p=[0.6, 0.3, 0.08, 0.015, 0.005])]
    return np.hstack([levels, random.normal(size=(rows, 2))])


def wide(random, rows):
    return correlated(random, rows, 120)


def fitted_to(x, rate=0.01, seed=0):
    return Familiarity.fit(torch.tensor(x, dtype=torch.float32), rate, np.random.default_rng(seed))


def flagged(familiarity, x):
    return familiarity.unfamiliar(torch.tensor(x, dtype=torch.float32)).mean()


def alarms_and_error(source, rows, rate, *, copies=1, repeats=60):
    """The share of fresh rows flagged, averaged over training sets; its standard error; the stated rate."""
    shares, stated = [], []
    for seed in range(repeats):
        random = np.random.default_rng([seed, rows])
        familiarity = fitted_to(np.repeat(source(random, rows), copies, axis=0), rate, seed)
        shares.append(flagged(familiarity, source(random, 500)))
        stated.append(familiarity.false_alarm_rate)
    return np.mean(shares), np.std(shares, ddof=1) / np.sqrt(repeats), np.mean(stated)


@pytest.mark.parametrize("source", [correlated, skewed, clusters, mixed, wide])
@pytest.mark.parametrize(("rows", "rate"), [(20, 0.01), (400, 0.01), (400, 0.1)])
def test_false_alarms_come_at_the_stated_rate(source, rows, rate):
    share, error, stated = alarms_and_error(source, rows, rate)
    assert abs(share - stated) < ERRORS * error
    # Twenty rows leave ten to calibrate on, which can promise no better than 1 in 11.
    assert stated == pytest.approx(1 / 11) if rows == 20 else 0.9 * rate < stated <= rate


def test_repeated_training_rows_do_not_raise_the_rate():
    share, error, stated = alarms_and_error(correlated, 200, 0.05, copies=5)
    assert share < stated + ERRORS * error


@pytest.mark.parametrize("rate", [0.01, 0.001])
def test_a_large_table_is_calibrated_on_a_sample(rate):
    random = np.random.default_rng(0)
    familiarity = fitted_to(correlated(random, 50_000), rate)
    # One binomial error for the new rows, and one for the calibration rows, which are 10,000 or more.
    error = np.sqrt(rate * (1 / 100_000 + 1 / 10_000))
    assert abs(flagged(familiarity, correlated(random, 100_000)) - rate) < ERRORS * error


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(1, 2))
def test_common_patterns_are_never_flagged(seed, values, width):
    patterns = np.indices([values] * width).reshape(width, -1).T
    familiarity = fitted_to(np.repeat(patterns, 20, axis=0), seed=seed)
    assert flagged(familiarity, patterns) == 0 and familiarity.false_alarm_rate < 0.05


def test_a_handful_of_rows_promises_nothing():
    x = correlated(np.random.default_rng(0), 4)
    familiarity = fitted_to(x)
    assert (familiarity.false_alarm_rate, flagged(familiarity, x), flagged(familiarity, x + 20)) == (1, 0, 1)


def shifted(x):
    return x + 3


def one_far_cell(x):
    x[np.arange(len(x)), np.arange(len(x)) % x.shape[1]] = 7
    return x


def broken_correlation(x):
    """Every cell is ordinary. The pair is 6 or more of its own standard deviations off."""
    x[:, 1] *= -1
    return x[(np.abs(x[:, 0]) > 1) & (np.abs(x[:, 0]) < 2)]


def between_the_clusters(x):
    """At the very mean, where no distance from it would notice."""
    return x / 10


@pytest.mark.parametrize(
    ("source", "change"),
    [
        (correlated, shifted),
        (correlated, one_far_cell),
        (wide, one_far_cell),
        (correlated, broken_correlation),
        (clusters, between_the_clusters),
    ],
)
def test_changed_rows_are_flagged(source, change):
    for seed in range(5):
        random = np.random.default_rng(seed)
        assert flagged(fitted_to(source(random, 1000), seed=seed), change(source(random, 1000))) > 0.9


def test_no_training_row_is_kept():
    x = torch.tensor(skewed(np.random.default_rng(0), 300), dtype=torch.float32)
    geometry = Familiarity.fit(x.repeat(4, 1), 0.01, np.random.default_rng(0)).geometry
    kept = torch.cat([geometry.prototypes, geometry.mean[None], geometry.middle[None]])
    assert torch.cdist(kept, x.double()).min() > 1e-3


def test_the_estimator_flags_far_cells_and_new_categories():
    new = houses(100, seed=1)[0]
    assert regressor().false_alarm_rate_ == 1 / 151
    for changed in (new.assign(area=1e300), new.assign(town="Dover"), new.assign(sold="2030-01-01")):
        assert regressor().unfamiliar(changed).all()


def test_any_date_after_the_last_is_flagged_and_counts_towards_the_rate(tmp_path):
    x = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=430), "level": np.arange(430) % 11})
    fit(BayesianRegressor, x[:400], x.level[:400]).save(tmp_path / "model")
    estimator = load(tmp_path / "model")
    assert estimator.unfamiliar(x[400:]).all()
    assert estimator.unfamiliar(x[:400]).mean() < 0.03
    assert estimator.false_alarm_rate_ == pytest.approx(2 / 201 + 1 / 400)


def test_a_file_that_has_no_latest_dates_keeps_its_flags():
    x = torch.tensor(correlated(np.random.default_rng(0), 400), dtype=torch.float32)
    familiarity = fitted_to(x[:20].numpy())
    tree = familiarity.with_dates(x[:20], [0]).describe()
    del tree["dates"], tree["latest"]
    np.testing.assert_array_equal(Familiarity.from_description(tree).unfamiliar(x), familiarity.unfamiliar(x))


def test_new_categories_count_towards_the_rate_unless_they_are_usual():
    x, y = houses(400)
    x["street"] = [f"street {row if row % 4 == 0 else row % 7}" for row in range(len(x))]
    x.loc[0, "town"], x.loc[1, "town"] = "Derry", "Ely"
    estimator = fit(BayesianRegressor, x, y)
    assert estimator.false_alarm_rate_ == pytest.approx(2 / 201 + 2 / 400)
    known = x[x.index % 4 == 0]
    new_street = known.assign(street="Abbey Road")
    np.testing.assert_array_equal(estimator.unfamiliar(new_street), estimator.unfamiliar(known))
    assert estimator.unfamiliar(new_street.assign(town="Dover")).all()


def test_the_rate_holds_on_a_real_table_with_many_categories(data_dir):
    table = pd.read_csv(data_dir / "tables" / "titanic3.csv").sample(frac=1, random_state=0)
    training, new = table[:900], table[900:]
    estimator = fit(BayesianRegressor, training.drop(columns="survived"), training.survived)
    rate = estimator.false_alarm_rate_
    error = np.sqrt(rate * (1 / len(new) + 1 / 450))
    assert rate < 0.03 and estimator.unfamiliar(new).mean() < rate + ERRORS * error
