"""What y means, and the likelihood that suits it."""

from dither._estimators._targets._numeric_targets import LIKELIHOODS, pose
from dither._estimators._targets._targets import GUIDES, Posed, Targets, as_classes, read_targets
