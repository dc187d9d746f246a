"""Changes of variable and exact moves that help a sampler on a head to mix."""

from dither._training._exact_moves._bias_move import BiasMove
from dither._training._exact_moves._rescaling import Rescaling
from dither._training._exact_moves._rotation import Rotation
