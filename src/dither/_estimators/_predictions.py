"""The estimators' calls of `predictive`."""

from typing import Any

from torch import Tensor

from dither._estimators._ensemble import StackedDraws
from dither._prediction import Classification, Labelled, Regression, Rescaled, Units, predictive


class RescaledRegression(Regression):
    def __new__(cls, stack: StackedDraws, outputs: Tensor, units: Units, exposure: Any) -> Any:
        return predictive(
            outputs, stack.shares, stack.likelihoods, Rescaled(units, exposure, stack.likelihoods[0])
        )


class LabelledClassification(Classification):
    def __new__(cls, stack: StackedDraws, outputs: Tensor, classes: Any) -> Any:
        return predictive(outputs, stack.shares, stack.likelihoods, Labelled(classes))
