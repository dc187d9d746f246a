"""Mixtures of Poisson and of negative binomial distributions, whose cdfs torch lacks."""

import math

import torch
from torch import Tensor, distributions

from dither._prediction._cdfs import Curves
from dither._prediction._mixture import Mixture
from dither._prediction._quantiles import Rows, search


class Counts(Mixture):
    def part_cdfs(self, y: Tensor) -> Tensor:
        return _cdfs(self.parts, y)

    def _quantile(self, level: Tensor) -> Tensor:
        mean, within, between, level = (one.flatten() for one in (*self.moments, level.expand(self.shape)))
        std, flat = (within + between).sqrt(), {name: one.flatten(1) for name, one in self.arguments.items()}

        def evaluate(y: Tensor, rows: Rows) -> Curves:
            parts = self.remade(self.parts, {name: values[:, rows] for name, values in flat.items()})
            return self.average(_cdfs(parts, y)), self.average(parts.log_prob(y).exp()), y

        low, high = self.bracket(mean, std, level)
        low, high = (low.floor() - 1).clamp(min=-1), high.ceil()
        # Wilson and Hilferty's approximation to the gamma distribution with these moments.
        third = std / mean / 3
        guess = (mean * (1 - third**2 + torch.special.ndtri(level) * third) ** 3).nan_to_num(0.0).round()
        counts = search(evaluate, level, (low, guess.clamp(low + 1, high), high), None)
        # Their variance is finite unless a wild input made it overflow, which should cost that row alone.
        return torch.where(std.isfinite(), counts, mean * math.inf)


def _cdfs(parts: distributions.Poisson | distributions.NegativeBinomial, y: Tensor) -> Tensor:
    from scipy import special

    terms = y.floor().clamp(min=0) + 1
    if isinstance(parts, distributions.Poisson):
        return torch.special.gammaincc(terms, parts.rate) * (y >= 0)
    failure = torch.sigmoid(-parts.logits).numpy()
    return torch.as_tensor(special.betainc(parts.total_count.numpy(), terms.numpy(), failure)) * (y >= 0)
