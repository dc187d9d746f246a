"""The scikit-learn estimators."""

from dither._estimators._classifier import BayesianClassifier
from dither._estimators._file import rebuild_estimator
from dither._estimators._regressor import BayesianRegressor
