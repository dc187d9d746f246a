"""The file from which a fit resumes."""

from dither._training._checkpoints._checkpoint import Checkpoint, deferred_interrupt
from dither._training._checkpoints._identity import describe_data, signature
