"""`dither.fit`."""

from dither._training._chains import checked_layers
from dither._training._fit import fit
