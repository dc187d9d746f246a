"""Tells whether a module was trained on these very rows."""

import copy
import itertools
import math

import torch
from scipy import stats
from torch import Tensor, nn

from dither import likelihoods
from dither._model import Values
from dither._training._adjusting._sample import Sample, centers_and_targets
from dither._training._start import comparable_outputs, working_copy

_MOST_ROWS, _MOST_COORDINATES = 700, 20_000
_RIDGE = 1e-5
_SHARPER = 1.25
_BOUND = 2.58  # which a normal score passes once in 200


@torch.no_grad()
def has_seen_labels(model: nn.Module, trained: Values, likelihood: object, sample: Sample) -> bool:
    """A classifier is too sure of new rows, but sharper logits would fit its own rows better."""
    if not isinstance(likelihood, likelihoods.Categorical | likelihoods.Bernoulli):
        return False
    own, pairs = copy.deepcopy(likelihood), sample.outputs(working_copy(model, trained).eval())
    return sum(float(own.nll(logits, y) - own.nll(_SHARPER * logits, y)) for logits, y in pairs) > 0


def has_seen(model: nn.Module, trained: Values, likelihood: object, sample: Sample) -> bool:
    """For a regression, from its tangent kernel K. Training leaves two marks on its rows, and either counts.

    It bends the outputs towards each target, so a row's residual leans the way in which its output stands
    out from what the other rows imply. And it removes the residuals along K's main directions first, which
    on new rows are where a model errs most.
    """
    outputs, residuals, jacobian = _linearised(model, trained, likelihood, sample)
    kernel = jacobian @ jacobian.T
    if len(kernel) < 3 or not 0 < kernel.trace() < math.inf:
        return False
    values, directions = torch.linalg.eigh(kernel)
    inverse = (directions / (values + _RIDGE * values.mean())) @ directions.T
    stands_out = inverse @ outputs / inverse.diag().sqrt()
    return _score(stands_out, residuals) > _BOUND or _score(-values, (residuals @ directions).abs()) > _BOUND


def _linearised(
    model: nn.Module, trained: Values, likelihood: object, sample: Sample
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's output, residual and gradient. Several outputs count as their sum."""
    module = working_copy(model, trained).eval()
    tensors = [module.get_parameter(name) for name in trained]
    stride = math.ceil(sum(one.numel() for one in tensors) / _MOST_COORDINATES)
    rows = ((x.take(slice(i, i + 1)), y[i : i + 1]) for x, y in sample.batches for i in range(len(y)))
    shape = next(sample.outputs(module))[0].shape[1:]  # a lone row's may be squeezed
    found = []
    for x, y in itertools.islice(rows, _MOST_ROWS):
        center, target = centers_and_targets(likelihood, comparable_outputs(module, x).reshape(1, *shape), y)
        gradients = torch.autograd.grad(center.sum(), tensors, materialize_grads=True)
        flat = torch.cat([one.to_dense().flatten() for one in gradients])[::stride]
        found.append(torch.cat([center.sum()[None], (target - center).sum()[None], flat]).detach().cpu())
    table = torch.stack(found).double()
    return table[:, 0], table[:, 1], table[:, 2:]


def _score(first: Tensor, second: Tensor) -> float:
    """Spearman's correlation, in standard errors."""
    ranks = torch.stack([torch.from_numpy(stats.rankdata(one)) for one in (first, second)])
    return float(torch.corrcoef(ranks)[0, 1]) * math.sqrt(len(first) - 1)
