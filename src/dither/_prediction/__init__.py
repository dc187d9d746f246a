"""The predictive distribution: a mixture over draws, and the questions that it answers."""

from dither._prediction._calibrating import find_calibration
from dither._prediction._calibration import Calibration
from dither._prediction._classification import Classification, class_fields
from dither._prediction._large import MOST_OUTPUTS, Part, in_parts, summarised
from dither._prediction._mixture import Mixture
from dither._prediction._predictive import Predictor, has_distribution, widened
from dither._prediction._regression import Regression, thresholds
from dither._prediction._selection import select_from
from dither._prediction._tracking import is_tracked, outside_transforms, plain
from dither._prediction._transforms import Labelled, Rescaled, Transform, Units
