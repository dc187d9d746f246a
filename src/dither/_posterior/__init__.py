"""What every method ends in: the posterior and its file."""

from dither._posterior._assessment import SKILL_DRAWS, SKILL_ROWS, assess, measure_mixing
from dither._posterior._batch_norm import (
    BATCH_NORM_POOL,
    BATCH_NORM_ROWS,
    batch_norm_layers,
    batch_rows,
    has_batch_norm,
    mixed_batches,
    replayed,
    tracking_layers,
    with_own_statistics,
)
from dither._posterior._distributions import (
    Draws,
    Family,
    Mask,
    MeanField,
    WeightDistribution,
    spread_all,
    take_all,
    unwrapped,
    with_fixed,
    wrapped,
)
from dither._posterior._file import (
    check_architecture,
    describe_component,
    describe_likelihood,
    describe_posterior,
    parameter_shapes,
    rebuild_component,
    rebuild_posterior,
    some_names,
)
from dither._posterior._pool import DEFAULT_DRAWS
from dither._posterior._posterior import Posterior
from dither._posterior._settling import TRIAL_ROWS, settled
