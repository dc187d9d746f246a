"""The experiment, its picture and the table behind `dither demo`."""

from dither._demo._experiment import Results, run
from dither._demo._picture import demo_figure
from dither._demo._table import SOURCE, TARGET, diabetes
