"""Whatever is passed as X, as a DataFrame for the encoder."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dither.errors import DitherWarning, InputError

# The name of the column index of a frame that was an array, whose 0, 1, 2 are not labels.
_POSITIONS = "dither.positions"

# Parts of these messages are scikit-learn's own words, which its checks look for.


def as_frame(X: Any) -> pd.DataFrame:
    if sparse.issparse(X):
        raise InputError(
            "Sparse input is not supported. Pass X.toarray(), or the columns as they were before one-hot "
            "encoding: the estimator encodes categories itself."
        )
    if hasattr(X, "to_pandas"):
        X = X.to_pandas()
    frame = X if isinstance(X, pd.DataFrame) else _from_array(X)
    if isinstance(frame.columns, pd.MultiIndex):
        frame = frame.set_axis([" ".join(map(str, name)) for name in frame.columns], axis=1)
    if any(dtype.kind == "c" for dtype in frame.dtypes):
        raise InputError("Complex data not supported. Give the real and imaginary parts a column each.")
    if not frame.shape[1]:
        raise InputError(f"X has 0 feature(s) (shape={frame.shape}) while a minimum of 1 is required.")
    return frame


def lined_up(frame: pd.DataFrame, names: Sequence[Hashable], owner: str) -> pd.DataFrame:
    """Columns go by name if both sides have names, and otherwise by position."""
    if not (_numbered(frame.columns) or _numbered(names)):
        return frame
    if frame.shape[1] != len(names):
        raise InputError(
            f"X has {frame.shape[1]} features, but {owner} is expecting {len(names)} features as input. "
            "Columns without names go by position, so pass the same ones as to fit()."
        )
    labelled = frame.columns.name != _POSITIONS and _numbered(frame.columns) and _numbered(names)
    if not labelled:
        return frame.set_axis(list(names), axis=1)
    in_order = [str(at) for at in range(len(names))]
    if list(map(str, names)) == in_order != list(map(str, frame.columns)):
        # Training's 0, 1, 2 may have been labels or an array's positions.
        warnings.warn(
            "The columns of X are numbered out of order, and were matched by those numbers. To match them by "
            "position, pass X.to_numpy().",
            DitherWarning,
            stacklevel=4,
        )
    return frame


def _numbered(names: Sequence[Hashable]) -> bool:
    return set(map(str, names)) == set(map(str, range(len(names))))


def _from_array(X: Any) -> pd.DataFrame:
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise InputError(f"The rows of X must all have the same length: {error}") from error
    if array.ndim != 2:
        advice = (
            "Reshape your data: X.reshape(-1, 1) if it is one column, X.reshape(1, -1) if it is one row."
            if array.ndim == 1
            else "Pass a DataFrame or a 2-D array."
        )
        got = f"shape {array.shape}" if array.ndim else f"a {type(X).__name__}"
        raise InputError(f"X must be a table of rows and columns, got {got}. {advice}")
    if array.dtype.kind in "US":
        # NumPy has turned the numbers of a mixed list into text.
        array = np.asarray(X, dtype=object)
    if np.ma.is_masked(X):
        array = (
            np.where(X.mask, np.nan, array)
            if array.dtype.kind in "iuf"
            else np.where(X.mask, np.array(None), array)
        )
    columns = pd.RangeIndex(array.shape[1], name=_POSITIONS)
    return pd.DataFrame(array, columns=columns, copy=False).infer_objects()
