"""`dither.fit`."""

from dither._training._chains import NotDense, checked_layers
from dither._training._fit import fit
