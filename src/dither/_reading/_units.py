"""What stands beside a number: 72.5 kg, $3, 942.50 EUR, 45%."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dither._reading._cells import matches
from dither._reading._names import quoted
from dither.errors import InputError

PERCENT = "%"
_SYMBOLS = "$€£¥₹₩₽₺"
# Before a number other letters make a code or a label, such as A12 or "room 4".
_CODES = (
    "usd|eur|gbp|jpy|chf|cad|aud|nzd|cny|rmb|hkd|sgd|inr|krw|sek|nok|dkk|pln|czk|huf|rub|brl|mxn|zar|aed|try"
)
_BEFORE = rf"(?:r|us)?\$|[{_SYMBOLS}]|(?:{_CODES}) "
_AFTER = rf"(?:r|us)\$|[{_SYMBOLS}%]|[\pL°][\pL°/$€£]{{0,11}}[23]?\.?"
_NUMBER = r"[-+]?[\d.,](?:[\d.,'’ ]*[\d.,])?(?:e[-+]?\d+)?-?"
_AMOUNT = rf"^(?P<sign>[-+]?)(?P<before>{_BEFORE})? ?(?P<number>{_NUMBER}) ?(?P<after>{_AFTER})?$"
_SAME = {"us$": "$", "usd": "$", "eur": "€", "euro": "€", "euros": "€", "gbp": "£", "jpy": "¥", "inr": "₹"}


class Amounts(NamedTuple):
    values: np.ndarray  # Percentages are fractions.
    unit: str = ""


def split_units(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Each folded text without its unit, and the unit, which is "" if there is none."""
    if not matches(texts, r"[^-+\d.,e]|-$").any():
        return texts, np.full(len(texts), "", dtype=object)
    texts = pc.replace_substring_regex(texts, "[−–]", "-")
    texts = pc.replace_substring_regex(texts, r"^\((.*)\)( ?[^\d()]*)$", r"-\1\2")
    # A spreadsheet's accounting format shows zero as a dash beside the currency.
    texts = pc.replace_substring_regex(texts, rf"^(?:({_BEFORE}) ?-|- ?([{_SYMBOLS}]))$", r"\1\2 0")
    parts = pc.extract_regex(texts, _AMOUNT)

    def joined(*names: str) -> pa.Array:
        fields = (pc.struct_field(parts, name) for name in names)
        return pc.binary_join_element_wise(*fields, pa.scalar("", texts.type))

    bare = pc.replace_substring_regex(pc.coalesce(joined("sign", "number"), texts), r"^([\d.,]+)-$", r"-\1")
    written = joined("before", "after").fill_null("").dictionary_encode()
    units = np.array([_plain(unit) for unit in written.dictionary.to_pylist()], dtype=object)
    return bare, units[written.indices.to_numpy()]


def are_words(units: np.ndarray) -> np.ndarray:
    """Which units are letters that might as well be a slip or part of a code, unlike $ and %."""
    places, distinct = pd.factorize(units)
    return np.array([unit != "" and unit[-1] not in _SYMBOLS + PERCENT for unit in distinct], bool)[places]


def in_trained_unit(
    amounts: Amounts, unit: str | None, usual: tuple[float, float], largest: float, name: object
) -> tuple[np.ndarray, list[str]]:
    """The values in training's `unit`, and notes. Training had `usual` values, of a size up to `largest`.

    `unit` is None for a model that did not record it.
    """
    values, given = amounts
    present = values[~np.isnan(values)]
    if given == (unit or "") or not present.any():
        return values, []
    has = f"Column {quoted(name)} has numbers {_in(given)}, and in training it had them {_in(unit)}."
    if given and unit:
        raise InputError(f"{has} Convert them.")

    def fits(factor: float) -> bool:
        return bool(((usual[0] <= factor * present) & (factor * present <= usual[1])).mean() > 0.9)

    if are_words(np.array([given], dtype=object))[0]:
        # The word may as well be "k" or "million" as the unit that training left out.
        if not fits(1):
            raise InputError(f"{has} They are also far from its values. Convert them.")
        return values, [f"{has} The unit was taken to be the same."]
    if unit is None or PERCENT not in (given, unit):
        return values, []
    # The side without the sign may write 23% as 0.23 or as 23.
    factor, now = 100 if given else 0.01, np.abs(present).max()
    bare, signed = (largest, now) if given else (now, largest)
    as_points = fits(factor) if fits(factor) != fits(1) else bare > 1.5 * max(1, signed)
    if as_points:
        return values * factor, [f"{has} 23% was taken to be the same as 23."]
    return values, [f"{has} 23% was taken to be the same as 0.23."] if given else []


def _plain(unit: str) -> str:
    unit = unit.rstrip(" .")
    # A plural, but not ms or m/s.
    return _SAME.get(unit, unit.removesuffix("s") if len(unit) > 2 and unit.isalpha() else unit)


def _in(unit: str | None) -> str:
    return f"in {quoted(unit)}" if unit else "without a unit"
