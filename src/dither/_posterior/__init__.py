"""What every method ends in: the posterior and its file."""

from dither._posterior._assessment import SKILL_DRAWS, SKILL_ROWS, assess, measure_mixing
from dither._posterior._batch_norm import (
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
    BATCH_NORM_POOL,
    Draws,
    Family,
    Kronecker,
    Mask,
    MeanField,
    WeightDistribution,
    chain_from_tree,
    masked,
    spread_all,
    with_fixed,
)
from dither._posterior._file import (
    check_architecture,
    describe_likelihood,
    parameter_shapes,
    parts_from_tree,
    parts_to_tree,
)
from dither._posterior._parts import DEFAULT_DRAWS
from dither._posterior._posterior import Posterior, parts_of, rebuilt
from dither._posterior._runner import Runner
from dither._posterior._settling import TRIAL_ROWS, settled
