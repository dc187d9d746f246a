"""Signs that a table will mislead a model."""

import numpy as np
import pandas as pd

from dither.tables._cells import MissingCodes


def missing_codes(frame: pd.DataFrame, *, na: MissingCodes = ()) -> list[str]:
    return []


def leaks(
    frame: pd.DataFrame, target: np.ndarray, *, classification: bool, na: MissingCodes = ()
) -> list[str]:
    return []
