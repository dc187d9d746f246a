"""An effect for each level of a category with too many for an input each, shrunk by its evidence.

It is the level's random intercept in a linear mixed model of the other inputs. A training row gets the effect
that its level has without that row, so the network learns how far to trust one for new rows.
"""

from collections.abc import Sequence

import numpy as np

_ROUNDS = 6
_LEAST_VARIANCE = 1e-6  # of a target whose own is about 1


def level_effects(
    x: np.ndarray, guide: np.ndarray, columns: Sequence[np.ndarray], weights: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each of `columns` numbers the rows' levels from 0, with -1 for none.

    For each, the inputs of its levels and those of the training rows: an effect on each column of `guide`,
    and the share of the effects' spread that is still in doubt.
    """
    from sklearn.linear_model import Ridge

    if not columns:
        return []
    fitted = [np.zeros_like(guide) for _ in columns]
    for _ in range(_ROUNDS):
        rest = guide - sum(fitted)
        linear = Ridge(alpha=x.shape[1]).fit(x, rest.astype(x.dtype), weights).predict(x)
        errors, found = rest - linear.reshape(guide.shape), []
        for at, levels in enumerate(columns):
            errors = errors + fitted[at]
            found.append(_intercepts(errors, levels, weights))
            fitted[at] = inputs_of_rows(found[-1][0], levels)[:, :-1]
            errors = errors - fitted[at]
    return found


def inputs_of_rows(table: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.where(levels[:, None] >= 0, table[levels], 0)


def _intercepts(errors: np.ndarray, levels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    has = levels >= 0
    own, weight, level = errors[has], weights[has, None], levels[has]
    counts = np.bincount(level, weight[:, 0])[:, None]
    sums = np.stack([np.bincount(level, column) for column in (weight * own).T], 1)
    means = sums / counts
    # The moments of a one-way analysis of variance. All the rows' errors count as one more degree of freedom,
    # which is all that there is when no level repeats.
    within = (weight * (own - means[level]) ** 2).sum(0) + errors.var(0) + _LEAST_VARIANCE
    noise = within / (max(weight.sum() - len(counts), 0) + 1)
    spread = ((counts * means**2 - noise).sum(0) / counts.sum()).clip(min=_LEAST_VARIANCE)
    prior_rows = noise / spread

    def inputs(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
        doubt = np.sqrt(prior_rows / (counts + prior_rows)).mean(1)
        return np.column_stack([sums / (counts + prior_rows), doubt]).astype(np.float32)

    left_out = np.zeros((len(levels), errors.shape[1] + 1), np.float32)
    left_out[has] = inputs(sums[level] - weight * own, counts[level] - weight)
    return inputs(sums, counts), left_out
