"""A column's cells as labels, however each is spelled."""

import re
from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from dither._reading._cells import Cells, MissingCodes, declared_spellings, matches
from dither._reading._conventions import Conventions
from dither._reading._names import label_key, tidy

_TRUTH_PAIRS = (
    *(("true", "false"), ("yes", "no"), ("y", "n"), ("t", "f")),
    *(("wahr", "falsch"), ("ja", "nein"), ("vrai", "faux"), ("oui", "non"), ("verdadero", "falso")),
)
TRUTH = {word: word == pair[0] for pair in _TRUTH_PAIRS for word in pair}
_TRUTH_OR_DIGIT = TRUTH | {"1": True, "0": False}
_PLAIN_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,](\d\d?|\d{4,}))?")
_REGIONS = {"eu", "eur", "europe", "emea", "apac", "apj", "asia", "latam", "mea", "mena", "anz"}


class Labels(NamedTuple):
    """A column's distinct labels, in the order of their keys."""

    codes: np.ndarray  # For each row, the place of its label; -1 where it is missing.
    keys: list[str]
    spellings: np.ndarray  # The commonest spelling of each.
    counts: np.ndarray

    @classmethod
    def of(cls, column: pd.Series, na: MissingCodes = (), *, known: Container[str] | None = None) -> "Labels":
        """A lone "-" and NA are missing, unless the other labels or training's `known` keys say not."""
        cells = Cells.of(column, na)
        keys = np.array(cells.texts.to_pylist(), dtype=object)
        for at in np.flatnonzero(matches(cells.texts, r"[.,]0+$|\.$")):
            keys[at] = label_key(keys[at])
        signs = "-" in (known or ()) or (keys == "+").any()
        missing = cells.missing if signs else cells.missing | (keys == "-")
        if (place := keys == "na").any() and "na" not in declared_spellings(na):
            is_label = _na_is_a_place(cells, place, ~missing) if known is None else "na" in known
            missing = missing & ~(place & is_label)
        keys[missing] = None
        places, distinct = pd.factorize(keys, sort=True)
        commonest_first = np.argsort(-cells.counts, kind="stable")
        commonest_first = commonest_first[~missing[commonest_first]]
        chosen = commonest_first[np.unique(places[commonest_first], return_index=True)[1]]
        spellings = np.empty(len(chosen), dtype=object)
        spellings[:] = [tidy(v) if isinstance(v, str) else v for v in cells.values.take(chosen).tolist()]
        codes = cells.spread(places, -1)
        return cls(codes, distinct.tolist(), spellings, np.bincount(codes[codes >= 0]))


def _na_is_a_place(cells: Cells, place: np.ndarray, labels: np.ndarray) -> bool:
    """North America beside EU and APAC, or Namibia among the codes of other countries."""
    if "NA" not in map(str.strip, map(str, cells.values[place])):
        return False
    keys = set(cells.texts.filter(labels).to_pylist())
    if keys & _REGIONS or Conventions.of(cells.column).na_among_numbers:
        return bool(keys & _REGIONS)
    codes = all(re.fullmatch(r" *[A-Z]{2} *", str(label)) for label in cells.values[labels])
    return codes and len(keys) > 1


def known_labels(keys: Iterable[str], known: Collection[str]) -> list[str | None]:
    """For each key the known one that it means, even if another program saved it. None if there is none."""
    meanings: dict[str, str | None] = {}
    truths = {_TRUTH_OR_DIGIT.get(key) for key in known} == {True, False}

    def meaning(key: str) -> str:
        if truths and key in _TRUTH_OR_DIGIT:
            return "true" if _TRUTH_OR_DIGIT[key] else "false"
        # Spreadsheets change the decimal mark and drop zeros. With three decimals it may be thousands.
        number = _PLAIN_NUMBER.fullmatch(key)
        return f"{number[1]}{number[2]}.{(number[3] or '').rstrip('0')}" if number else key

    for key in known:
        # Where training told 1.1 from 1.10, another spelling could be either.
        meanings[meaning(key)] = None if meaning(key) in meanings else key
    return [key if key in known else meanings.get(meaning(key)) for key in keys]
