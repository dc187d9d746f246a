"""The scikit-learn classifier."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from torch import Tensor

from dither._estimators._ensemble import StackedDraws
from dither._estimators._estimator import Estimator, one_or_all
from dither._estimators._targets import GUIDES, Posed, Targets, as_classes
from dither._prediction import Classification, Labelled, Predictor
from dither._reading import Encoded
from dither.errors import InputError


class BayesianClassifier(ClassifierMixin, Estimator):
    """A Bayesian neural network for a table as it comes, with calibrated class probabilities.

    Several columns of labels get a network each. `classes_`, the probabilities, the distribution,
    `posterior_` and `diagnose()` are then lists, with an entry for each column.

    Args:
        method: "sghmc", "sgld", "bbb", "ivon", "vadamw", or "map" for a deep ensemble.
        hidden: The width of each hidden layer. None chooses by the size of the data.
        chains: The number of independent runs. None chooses.
        effort: Multiplies the length of the run.
        na: Numbers or words that stand for a missing value in X, such as [-200].
        false_alarm_rate: The share of ordinary rows that `unfamiliar` may flag.
        progress: Show a progress bar.
        random_state: A seed or a NumPy generator.

    Attributes:
        classes_: The labels, sorted.
        feature_importances_: Each input column's share in the predictions.
        false_alarm_rate_: The rate that `unfamiliar` really has, given the number of rows.
        target_names_: The names in y, if it was a Series or a DataFrame.
    """

    _task = "classification"

    def __init__(
        self,
        *,
        method: str = "sghmc",
        hidden: Sequence[int] | None = None,
        chains: int | None = None,
        effort: float = 1.0,
        na: Sequence[Any] = (),
        false_alarm_rate: float = 0.01,
        progress: bool = False,
        random_state: Any = None,
    ) -> None:
        self.method = method
        self.hidden = hidden
        self.chains = chains
        self.effort = effort
        self.na = na
        self.false_alarm_rate = false_alarm_rate
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Reads the columns of `X`, samples the network's posterior, and calibrates `unfamiliar`.

        Args:
            X: The table.
            y: Each row's label.
            sample_weight: How much each row counts.
            groups: Each row's group, such as its patient, if predictions are for new groups.
        """
        return self._fit(X, y, sample_weight, groups)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        numbers = self._gather(self._encode(X), lambda p: p.label)
        labels = [classes[chosen] for classes, chosen in zip(self._classes, numbers, strict=True)]
        if len(labels) == 1:
            return labels[0]
        return np.stack(labels, axis=1, dtype=None if len({one.dtype for one in labels}) == 1 else object)

    def predict_proba(self, X: Any) -> Any:
        """The probability of each class, in the order of `classes_`."""
        return one_or_all(self._gather(self._encode(X), lambda p: p.probs))

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`, which stays finite where the probability rounds to 0."""
        return one_or_all(self._gather(self._encode(X), lambda p: p._log_mixture()))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _gather(self, x: Encoded, field: Callable[[Classification], Tensor]) -> list[np.ndarray]:
        """A field of every row's distribution, for each column of labels."""
        results: list[np.ndarray] = []
        for rows, found in self._distributions(x):
            parts = [field(one).numpy() for one in (found if isinstance(found, list) else [found])]
            results = results or [np.empty((len(x), *part.shape[1:]), part.dtype) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[rows] = part
        return results

    def _pose(
        self, targets: Targets, x: Tensor, weights: np.ndarray, exposure: Any, random: np.random.Generator
    ) -> Posed:
        found = [as_classes(column, targets.called(index)) for index, column in enumerate(targets.columns)]
        problems = [
            {"y": torch.from_numpy(numbers), "likelihood": "categorical", "outputs": max(len(classes), 2)}
            for classes, numbers in found
        ]
        guide = np.hstack([_guide(numbers) for _, numbers in found[:GUIDES]])[:, :GUIDES]
        return Posed([classes for classes, _ in found], problems, guide, weights)

    def _adopt_meaning(self, meaning: Any) -> None:
        self._classes = [one if isinstance(one, np.ndarray) else _rebuild_labels(one) for one in meaning]
        self.classes_ = one_or_all(self._classes)

    def _describe_meaning(self) -> Any:
        return [_describe_labels(classes) for classes in self._classes]

    def _distribution(self, stacks: list[StackedDraws], outputs: list[Tensor], exposure: Any) -> Any:
        columns = zip(stacks, outputs, map(Labelled, self._classes), strict=True)
        return one_or_all(
            [Predictor(one.shares, one.likelihoods, labels)(own) for one, own, labels in columns]
        )

    def _expected(self, stack: StackedDraws, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1).mean(0)


def _guide(numbers: np.ndarray) -> np.ndarray:
    """A mark for each class but the commonest, at a variance of 1 in all. Many classes share the marks."""
    ranks = np.argsort(np.argsort(-np.bincount(numbers), kind="stable"))[numbers]
    marks = (ranks[:, None] % (GUIDES + 1) == np.arange(1, np.clip(ranks.max(), 1, GUIDES) + 1)).astype(float)
    return (marks - marks.mean(0)) / (np.sqrt(marks.var(0).sum()) or 1.0)


def _describe_labels(classes: np.ndarray) -> dict[str, Any]:
    kind = classes.dtype.kind
    values = classes.astype(np.int64).tolist() if kind in "mM" else classes.tolist()
    if kind == "S":
        values = [value.decode("latin-1") for value in values]
    if odd := [value for value in values if not isinstance(value, str | int | float)]:
        raise InputError(
            f"A file holds labels that are text, numbers, booleans or datetime64, but {odd[0]!r} is a "
            f"{type(odd[0]).__name__}. Fit on y.astype(str)."
        )
    return {"dtype": classes.dtype.str, "values": values}


def _rebuild_labels(saved: dict[str, Any]) -> np.ndarray:
    dtype = np.dtype(saved["dtype"])
    values = [value.encode("latin-1") for value in saved["values"]] if dtype.kind == "S" else saved["values"]
    return np.array(values, dtype=dtype)
