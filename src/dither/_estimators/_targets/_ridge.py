"""A quick linear model, by which the estimators make choices before the network is trained."""

import numpy as np
from torch import Tensor

from dither._estimators._inputs import Features

_MOST_ROWS, _MOST_VALUES = 4000, 2_000_000
_PENALTIES = np.logspace(-4, 2, 13)  # of the number of rows


class Ridge:
    """On some of the rows, with the penalty for each target that leaves the least error on a row left out."""

    def __init__(self, x: np.ndarray, rows: np.ndarray) -> None:
        self.rows, self.x = rows, x

    @classmethod
    def of_sample(cls, x: Tensor, random: np.random.Generator) -> "Ridge":
        rows = random.permutation(len(x))[: min(_MOST_ROWS, max(_MOST_VALUES // x.shape[1], 200))]
        return cls(Features.fit(x[rows])(x[rows]).double().numpy(), rows)

    def of_rows(self, chosen: np.ndarray) -> "Ridge":
        return Ridge(self.x[chosen], self.rows[chosen])

    def left_out_errors(self, y: np.ndarray) -> np.ndarray:
        from sklearn.linear_model import RidgeCV

        model = RidgeCV(
            len(y) * _PENALTIES,
            # With a scorer it keeps the predictions. A named one checks its input on each of many calls.
            scoring=lambda _, predicted, truth: -np.square(predicted - truth).mean(),
            alpha_per_target=True,
            store_cv_results=True,
        )
        errors = model.fit(self.x, y).cv_results_.reshape(*y.shape, -1) - y[..., None]
        return np.take_along_axis(errors, np.square(errors).sum(0).argmin(1)[None, :, None], 2)[..., 0]
