"""When a category that training never saw is a surprise, and how often that happens by chance."""

import numpy as np
import pandas as pd

from dither._reading import CategoryEncoder, Encoder, Labels

_LABELLED = ("category", "boolean")


def open_ended_columns(encoder: Encoder, frame: pd.DataFrame, rate: float) -> tuple[list[str], float]:
    """The open-ended columns, and the chance that an ordinary row has a new category in any other.

    A category that occurs once would be new had its row been held out, so the share of such rows estimates
    that chance. A column is open-ended, as a street or a cabin is, if it has a long tail of rare categories
    that alone would exceed the false-alarm rate.
    """
    open_ended, novel = [], np.zeros(len(frame), dtype=bool)
    for column, (_, cells) in zip(encoder.columns, frame.items(), strict=True):
        if column.used and column.kind in _LABELLED:
            labels = Labels.of(cells, encoder.na)
            alone = np.append(labels.counts == 1, False)[labels.codes]
            if isinstance(column.encoder, CategoryEncoder) and column.encoder.rare and alone.mean() > rate:
                open_ended.append(column.name)
            else:
                novel |= alone
    return open_ended, float(novel.mean())
