import numpy as np

from dither._reading._labels import Labels


def read_labels(column, na=()):
    """Each row's label in its commonest spelling, or None."""
    labels = Labels.of(column, na)
    return np.append(labels.spellings, [None])[labels.codes]
