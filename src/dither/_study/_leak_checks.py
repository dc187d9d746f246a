"""Signs that a column gives the target away."""

import numpy as np
import pandas as pd
import scipy

from dither._reading import MissingCodes, as_argument, center_and_scale, listed, quoted
from dither._study._readable import readable_columns

_MOST_ROWS = 20_000
_FEWEST_ROWS = 30
_MOST_TERMS = 5
_MOST_CANDIDATE_TERMS = 100


def leaks(
    frame: pd.DataFrame, target: np.ndarray, *, classification: bool, na: MissingCodes = ()
) -> list[str]:
    """Warnings about columns that give the target away. `frame` does not hold the target itself.

    Strength alone proves nothing, so the rules ask for what honest measurements hardly ever show: a
    formula, no exceptions, or a column that is only filled in for one outcome.
    """
    # The shuffle also keeps a file sorted by its target from ordering the ties in a column.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~pd.isna(target)))[:_MOST_ROWS]
    if len(rows) < _FEWEST_ROWS:
        return []
    target, classes = pd.factorize(target[rows]) if classification else (target[rows].astype(float), None)
    if (target == target[0]).all():
        return []
    numbers, reasons = {}, {}
    for name, kind, values in readable_columns(
        frame.iloc[rows], ["number", "category", "boolean", "date"], na
    ):
        reason = None if classes is None else _filled_by_outcome(~np.isnan(values), target, classes)
        if not reason and kind != "date" and _determines(values, target, kind == "number", classification):
            reason = "determines the target almost exactly"
        if reason:
            reasons[name] = reason
        elif kind == "number":
            numbers[name] = values
    warnings = [_warning(f"{quoted(name)} {reason}", [name]) for name, reason in reasons.items()]
    if not classification and (terms := _formula(numbers, target)):
        warnings.append(_warning(f"The target can be calculated exactly from {listed(terms)}", terms))
    return warnings


def _warning(finding: str, names: list[str]) -> str:
    # A name that has a comma cannot be in a list.
    lists = names if any("," in name for name in names) else [",".join(names)]
    argument = " --drop ".join(map(as_argument, lists))
    they, them = ("it is", "it") if len(names) == 1 else ("they are", "them")
    return (
        f"{finding}, which suggests a leak. If {they} not known at the time of a prediction, leave {them} "
        f"out with --drop {argument}."
    )


def _filled_by_outcome(filled: np.ndarray, target: np.ndarray, classes: np.ndarray) -> str | None:
    """Whether the cell is filled gives a class away, as with anything recorded after the outcome."""
    for side, state in ((filled, "filled in"), (~filled, "empty")):
        rows = int(side.sum())
        if rows < _FEWEST_ROWS:
            continue
        counts = np.bincount(target[side])
        label, hits = counts.argmax(), counts.max()
        usual = (target == label).mean()
        pure = rows - hits <= rows * min(0.03, (1 - usual) / 10)
        chance = scipy.special.bdtrc(hits - 1, rows, usual)  # Of at least so many hits.
        # One site or batch that skipped a measurement can be pure, but will not be most of a class.
        broad = side is filled or hits >= 0.8 * (target == label).sum()
        if pure and broad and chance < 1e-9:
            return f"is {state} for {rows:,} rows, and {hits:,} of them are of class {quoted(classes[label])}"
    return None


def _determines(values: np.ndarray, target: np.ndarray, ordered: bool, classification: bool) -> bool:
    present = ~np.isnan(values)
    values, target = values[present], target[present]
    if len(values) < max(_FEWEST_ROWS, len(present) / 2) or (target == target[0]).all():
        return False
    if ordered and not classification:
        return bool(abs(pd.DataFrame({0: values, 1: target}).corr("spearman").iloc[0, 1]) > 0.9995)
    # Do rows that are neighbours in this column agree far better than neighbours at random?
    order = np.argsort(values, kind="stable")
    pairs = np.full(len(order) - 1, True) if ordered else np.diff(values[order]) == 0
    if pairs.mean() < 0.5:
        return False
    if not classification:
        scores = _scores(target)
        return bool(np.mean(np.diff(scores[order])[pairs] ** 2) < 2e-3)
    shares = np.unique(target, return_counts=True)[1] / len(target)
    at_random = pairs.sum() * (1 - shares @ shares)
    borders = len(shares) - 1 if ordered else 0
    return bool(at_random >= 20 and (np.diff(target[order]) != 0)[pairs].sum() - borders <= at_random / 100)


def _scores(values: np.ndarray) -> np.ndarray:
    center, scale = center_and_scale(values)
    return values / scale - center / scale


def _formula(numbers: dict[str, np.ndarray], target: np.ndarray) -> list[str]:
    """The few columns of which the target is an exact weighted sum, or an exact product or ratio."""
    if terms := _exact_terms(numbers, target):
        return terms

    def logarithm(values: np.ndarray) -> np.ndarray:
        return np.log(np.where(values > 0, values, np.nan))

    return _exact_terms({name: logarithm(values) for name, values in numbers.items()}, logarithm(target))


def _exact_terms(numbers: dict[str, np.ndarray], target: np.ndarray) -> list[str]:
    names: list[str] = []
    complete = ~np.isnan(target)
    for name in sorted(numbers, key=lambda name: np.isnan(numbers[name]).sum()):
        both = complete & ~np.isnan(numbers[name])
        if both.sum() >= max(_FEWEST_ROWS, len(target) / 2):
            names, complete = [*names, name], both
    if not names or np.ptp(target[complete]) == 0:
        return []
    goal = _scores(target[complete])
    columns = np.column_stack([_scores(numbers[name][complete]) for name in names])
    # With nearly as many columns as rows, any target is a weighted sum of them.
    chosen = np.argsort(-np.abs(goal @ columns))[: min(_MOST_CANDIDATE_TERMS, len(goal) // 3)]

    def fit(places: np.ndarray) -> tuple[np.ndarray, bool]:
        weights = np.linalg.lstsq(columns[:, places], goal, rcond=1e-9)[0]
        return weights, bool(np.mean((columns[:, places] @ weights - goal) ** 2) < 1e-6)

    weights, exact = fit(chosen)
    terms = np.sort(chosen[np.abs(weights) > 1e-3])
    if not exact or len(terms) > _MOST_TERMS or not fit(terms)[1]:
        return []
    needed = {names[at] for at in terms}
    return [name for name in numbers if name in needed]
