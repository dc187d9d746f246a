"""The optimizer that every method runs in: its parameters, their priors, and the checks before a step."""

from dither._optim._adam import adam_defaults, adam_update, next_rates
from dither._optim._blocks import READINGS, Ahead, Loop, as_taped, first_change, multiples
from dither._optim._bound_prior import BoundPrior, is_built_in
from dither._optim._callers import (
    LIGHTNING,
    TRANSFORMERS,
    calling_trainers,
    check_supported,
    is_linear_decay,
    optimizers_of,
    stores_draws,
)
from dither._optim._gradient_checks import (
    DIVERGED,
    LARGEST_GRADIENT,
    LARGEST_WEIGHTS,
    Work,
    check_weights,
    over_ranks,
    refusal,
)
from dither._optim._groups import Schedule
from dither._optim._optimizer import PosteriorOptimizer, copies, describe, fresh_seed
from dither._optim._parameter_state import Slot, publish, stand_down, stand_in, totals
from dither._optim._scales import Scales, squares_of
from dither._optim._start import Start, check_start, held_at_zero
from dither._optim._swap import WeightSwap
