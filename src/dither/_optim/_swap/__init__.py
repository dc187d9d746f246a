"""Has the module show a draw while a training pass is under way, and the mean at all other times."""

from dither._optim._swap._swap import WeightSwap, release_holders
