"""The predictive distribution: a mixture over draws, and the questions that it answers."""

from dither._prediction._mixture import bracket, part_cdfs, remade
from dither._prediction._prediction import (
    Classification,
    Regression,
    class_fields,
    predict,
    thresholds,
    widened,
)
from dither._prediction._tracking import is_tracked, outside_transforms, plain
