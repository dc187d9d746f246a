"""Signs that a table will mislead a model: codes that stand for missing values, and leaks of the target."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from dither._reading import (
    Labels,
    MissingCodes,
    as_argument,
    as_text,
    cell_at,
    center_and_scale,
    counted,
    kind_of,
    listed,
    quoted,
    read_numbers,
)
from dither.errors import InputError

_NINES = re.compile(r"-?9{2,}(\.9+)?|-9|-?(7{3,}|8{3,})|-?9{2,}8")
_OTHER_CODES = re.compile(r"-[1-9]0{2,}|-32768|32767|65535")
_MOST_ROWS = 20_000
_FEWEST_ROWS = 30
_WILD_GAP = 10
_MOST_TERMS = 5
_MOST_CANDIDATE_TERMS = 100


def missing_codes(frame: pd.DataFrame, *, na: MissingCodes = ()) -> list[str]:
    """A warning for each value, such as -999, that looks more like a code than a measurement."""
    found: dict[str, dict[str, int]] = {}
    for name, column in frame.items():
        try:
            values = read_numbers(column, na=na) if kind_of(column, na=na) == "number" else np.empty(0)
        except InputError:
            continue  # Encoding reports it.
        for code, rows in _codes(values[~np.isnan(values)]):
            found.setdefault(code, {})[str(name)] = rows
    return [
        f"{code} looks like a code for a missing value: it stands apart from the other values in "
        f"{listed(columns)} ({counted(sum(columns.values()), 'cell')}). If it is one, declare it with "
        f"--na {code}, which applies to every column."
        for code, columns in found.items()
    ]


def _codes(values: np.ndarray) -> Iterator[tuple[str, int]]:
    if not len(values):
        return
    for extreme in (values.min(), values.max()):
        code = as_text(extreme)
        nines = bool(_NINES.fullmatch(code))
        if not (nines or code == "-1" or _OTHER_CODES.fullmatch(code)):
            continue
        rows = int((values == extreme).sum())
        gaps = np.unique(np.abs(values - extreme))[1:]
        if len(gaps) < 2:
            continue
        nearest = gaps[:11]
        apart = gaps[0] > 10 * (nearest[-1] - nearest[0]) / (len(nearest) - 1)
        far = gaps[0] > gaps[-1] - gaps[0]
        # A pile on the only negative value of a quantity that is otherwise never negative.
        piled = extreme < 0 and (values < 0).sum() == rows and len(gaps) >= 10 and rows >= len(values) / 100
        if code == "-1":
            piled &= rows > 3 * (np.abs(values - extreme) == gaps[0]).sum() or gaps[0] > 5
            apart = False
        lone_negative = nines and extreme <= -99 and (values < 0).sum() == rows and len(gaps) >= 10
        if (apart and (rows >= 3 or (nines and far))) or (piled and rows >= 3) or lone_negative:
            yield code, rows


def wild_target(column: pd.Series, values: np.ndarray) -> list[str]:
    """A warning if a few of the column's `values` lie beyond a gap many times as wide as all the rest."""
    if len(values) < _FEWEST_ROWS or any(_codes(values)):
        return []
    # Halved, since the difference of two finite numbers need not be finite.
    distances = np.abs(values / 2 - np.quantile(values, 0.5, method="lower") / 2)
    farthest = np.sort(distances)[-max(len(values) // 100, 1) - 1 :]
    gaps = (farthest[:-1] > 0) & (farthest[1:] / (2 * _WILD_GAP) > farthest[:-1])
    if not gaps.any():
        return []
    wild = distances > farthest[gaps.argmax()]
    more = f" (and {wild.sum() - 1:,} more like it)" if wild.sum() > 1 else ""
    return [
        f"{cell_at(column, int(wild.argmax()))}{more}, far from its other values, which run from "
        f"{values[~wild].min():.6g} to {values[~wild].max():.6g}. That distorts the scores and the "
        "baselines. If it is a slip, correct the cell or declare it with --na."
    ]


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
    for name, column in frame.iloc[rows].items():
        try:
            kind = kind_of(column, na=na)
            if kind == "number":
                values = numbers[name] = read_numbers(column, na=na)
            elif kind in ("category", "boolean", "date"):
                codes = Labels.of(column, na).codes
                values = np.where(codes < 0, np.nan, codes)
            else:
                continue
        except InputError:
            continue  # Encoding reports it.
        reason = None if classes is None else _filled_by_outcome(~np.isnan(values), target, classes)
        if not reason and kind != "date" and _determines(values, target, kind == "number", classification):
            reason = "determines the target almost exactly"
        if reason:
            reasons[name] = reason
    warnings = [_warning(f"{quoted(name)} {reason}", [name]) for name, reason in reasons.items()]
    others = {name: values for name, values in numbers.items() if name not in reasons}
    if not classification and (terms := _formula(others, target)):
        warnings.append(_warning(f"The target can be calculated exactly from {listed(terms)}", terms))
    return warnings


def _warning(finding: str, names: list[str]) -> str:
    # A name that has a comma cannot be in a list.
    lists = names if any("," in str(name) for name in names) else [",".join(map(str, names))]
    argument = " --drop ".join(as_argument(str(one)) for one in lists)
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
        # Chernoff's bound on the log of the chance of so many hits.
        share = hits / rows
        chance = hits * np.log(usual / share) + (rows - hits) * np.log((1 - usual) / max(1 - share, 1e-9))
        # One site or batch that skipped a measurement can be pure, but will not be most of a class.
        broad = side is filled or hits >= 0.8 * (target == label).sum()
        if pure and broad and chance < np.log(1e-9):
            return f"is {state} for {rows:,} rows, and {hits:,} of them are of class {quoted(classes[label])}"
    return None


def _determines(values: np.ndarray, target: np.ndarray, ordered: bool, classification: bool) -> bool:
    present = ~np.isnan(values)
    values, target = values[present], target[present]
    if len(values) < max(_FEWEST_ROWS, len(present) / 2) or (target == target[0]).all():
        return False
    if ordered and not classification:
        ranks = pd.DataFrame({"column": values, "target": target}).rank()
        return bool(abs(ranks.corr().iloc[0, 1]) > 0.9995)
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
