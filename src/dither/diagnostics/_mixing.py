"""R-hat and the effective sample size, of predictions: a network's weights are not identified."""

import math
from typing import Any

import numpy as np

FEWEST_DRAWS = 8
_MOST_DIRECTIONS, _MOST_COLUMNS = 16, 32
_NEGLIGIBLE = 2e-3  # a singular value's share of the largest


def mixing(predictions: np.ndarray, log_likelihood: np.ndarray) -> dict[str, Any]:
    """`predictions` has shape (chains, draws, values), and `log_likelihood` (chains, draws).

    "small" says that the predictions vary in only a few directions, as a regression's do. Each direction
    is then checked, since a slow one would hide behind the others in any single prediction.
    """
    if not (np.isfinite(predictions).all() and np.isfinite(log_likelihood).all()):
        return {"finite": False}
    varied = predictions[..., predictions.std((0, 1)) > 0]
    if not varied.size:
        return {"small": True, "r_hat": 1.0, "ess": 1.0}
    directions = _directions((varied - varied.mean((0, 1))) / varied.std((0, 1)))
    if directions is None:
        r_hat, ess = _statistics(varied[..., :: -(-varied.shape[2] // _MOST_COLUMNS)])
        found = {"small": False, "r_hat": float(np.median(r_hat)), "ess": float(np.median(ess))}
    else:
        r_hat, ess = _statistics(directions)
        found = {"small": True, "r_hat": float(r_hat.max()), "ess": float(ess.min())}
    if log_likelihood.std() > 0:
        r_hat, ess = _statistics(log_likelihood[..., None])
        found |= {"log_likelihood_r_hat": float(r_hat[0]), "log_likelihood_ess": float(ess[0])}
    return found


def descent(predictions: np.ndarray, log_likelihood: np.ndarray) -> dict[str, float]:
    """By how much the last third of the draws fits better than the first, and how that third scatters.

    "shift" is how far the predictions have moved between them, over how much they differ from row to row.
    """
    third = log_likelihood.shape[1] // 3
    first, last = log_likelihood[:, :third], log_likelihood[:, -third:]
    early, late = predictions[:, :third].mean((0, 1)), predictions[:, -third:].mean((0, 1))
    return {
        "descent": float(last.mean() - first.mean()),
        "scatter": float(last.std(1).mean()),
        "shift": math.sqrt(np.square(late - early).mean() / max(late.var(), 1e-100)),
    }


def _directions(values: np.ndarray) -> np.ndarray | None:
    """The uncorrelated combinations of the values, sorted by how slowly they move; None if there are many."""
    chains, draws, columns = values.shape
    left, singular, _ = np.linalg.svd(values.reshape(-1, columns), full_matrices=False)
    rank = int((singular > _NEGLIGIBLE * singular[0]).sum())
    if rank > min(_MOST_DIRECTIONS, chains * draws // 4):
        return None
    white = left[:, :rank].reshape(chains, draws, rank)
    lagged = np.einsum("cdi,cdj->ij", white[:, 1:], white[:, :-1])
    return white @ np.linalg.eigh(lagged + lagged.T)[1]


def _statistics(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat, and the effective size for the mean or the spread, whichever is less."""
    from arviz_stats.base import array_stats

    values = np.moveaxis(values, 2, 0)
    with np.errstate(all="ignore"):
        ess = np.fmin(array_stats.ess(values, method="bulk"), array_stats.ess(values, method="sd"))
        if values.shape[1] == 1:  # R-hat wants two chains
            values = values[..., : values.shape[2] // 2 * 2].reshape(len(values), 2, -1)
        r_hat = array_stats.rhat(values)
    return np.nan_to_num(r_hat, nan=np.inf, posinf=np.inf).clip(max=1e6), np.nan_to_num(ess, nan=1.0)
