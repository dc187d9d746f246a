"""What the commands settle about a table before training. It loads no torch."""

from dither._study._outliers import missing_codes
from dither._study._study import Study, prepare
