"""What a sampler learns and watches as it runs."""

from dither._methods._adaptation._descent import (
    descent_steps,
    descent_updates,
    forget_descent,
    is_cold,
    rate_at,
    size,
    slow_the_noise,
)
from dither._methods._adaptation._recovery import Recovery
from dither._methods._adaptation._spread_cap import SpreadCap
from dither._methods._adaptation._step_sizes import measure_sizes
from dither._methods._adaptation._thermometer import Thermometer
from dither._methods._adaptation._trace import Trace
from dither._methods._adaptation._tuner import PACES, Tuner, one_thread
from dither._methods._adaptation._whitening import whitened
