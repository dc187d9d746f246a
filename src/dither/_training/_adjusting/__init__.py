"""Adjusts the defaults of `fit` to the module and the data."""

from dither._training._adjusting._adjustments import Adjustments
from dither._training._adjusting._choosing import choose
