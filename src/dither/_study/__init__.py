"""What the commands settle about a table before training. It loads no torch."""

from dither._study._outliers import missing_codes
from dither._study._roles import RowFacts, read_amounts, roles_in, rows_that_count
from dither._study._study import Study, prepare
from dither._study._task import read_target
