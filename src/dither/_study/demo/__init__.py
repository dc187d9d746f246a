"""The experiment, its picture and the table behind `dither demo`."""

from dither._study.demo._experiment import Results, run
from dither._study.demo._picture import demo_figure
from dither._study.demo._table import SOURCE, TARGET, diabetes
