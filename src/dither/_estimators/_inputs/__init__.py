"""What an estimator's network sees of a table."""

from dither._estimators._inputs._design import Design
from dither._estimators._inputs._features import Features, softened
from dither._estimators._inputs._frames import as_frame, lined_up
from dither._estimators._inputs._imputation import Imputer, Rows
from dither._estimators._inputs._steps import find_steps
