"""Likelihoods whose noise level is an output of the network."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, distributions, nn

from dither import _checks, priors
from dither.errors import InputError
from dither.likelihoods._axes import _OverAxis
from dither.likelihoods._readers import SPREADS

# A learned df is _DF_FLOOR + _DF_SPAN·exp(log_df_ratio). The floor keeps the std within twice the scale.
_DF_FLOOR, _DF_SPAN = 3.0, 7.0


class _WithPredictedSpread(_OverAxis):
    """The network gives a center and a spread for each target."""

    _holds = "the means and noise levels"

    def __init__(self, unit: float | Sequence[float], dim: int | None) -> None:
        super().__init__(dim)
        self.unit = unit

    @property
    def unit(self) -> float | list[float]:
        """What the softplus is multiplied by: one number, or one for each target."""
        return self._unit

    @unit.setter
    def unit(self, value: Any) -> None:
        value = value.tolist() if hasattr(value, "tolist") else value
        self._unit = (
            [_checks.number("unit", one, above=0) for one in value]
            if isinstance(value, list | tuple)
            else _checks.number("unit", value, above=0)
        )

    def _comparable(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs, self._rough_mean(outputs)

    def _center_and_spread(self, outputs: Tensor, floor: float) -> tuple[Tensor, Tensor]:
        if outputs.ndim < 2 or outputs.shape[axis := self._axis_of(outputs)] % 2:
            raise InputError(
                "A heteroscedastic likelihood needs two outputs for each target, a mean and a noise level, "
                f"but the outputs have shape {tuple(outputs.shape)}."
            )
        center, level = outputs.chunk(2, dim=axis)
        if not isinstance(self._unit, list):
            return center, F.softplus(level) * self._unit + floor
        if len(self._unit) != level.shape[axis]:
            raise InputError(
                f"unit has {len(self._unit)} numbers, but outputs of shape {tuple(outputs.shape)} are for "
                f"{level.shape[axis]} targets. Give one number, or one for each target."
            )
        unit = level.new_tensor(self._unit).reshape(-1, *[1] * (level.ndim - 1 - axis))
        return center, F.softplus(level) * unit + floor

    def _target_shape(self, shape: Sequence[int], axis: int) -> tuple[int, ...] | None:
        return None if shape[axis] % 2 else (*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])

    def _arguments(self) -> dict[str, Any]:
        return ({} if self._unit == 1 else {"unit": self._unit}) | super()._arguments()


class Heteroscedastic(_WithPredictedSpread):
    """Normal noise that depends on the input.

    For K targets the network has 2K outputs: the means, then K values that each give a std of
    `unit`·softplus(value) + `min_std`. They lie along axis `dim`, which is found as in `Categorical`.
    """

    def __init__(
        self, min_std: float = 1e-6, *, unit: float | Sequence[float] = 1.0, dim: int | None = None
    ) -> None:
        super().__init__(unit, dim)
        self.min_std = _checks.number("min_std", min_std, at_least=0)

    def distribution(self, outputs: Tensor) -> distributions.Normal:
        return distributions.Normal(*self._center_and_spread(outputs, self.min_std), validate_args=False)

    def _arguments(self) -> dict[str, Any]:
        return {"min_std": self.min_std, **super()._arguments()}


class MeanAndSpread(Heteroscedastic):
    """Normal noise, for a model that returns a pair: the means, and then their `spread`.

    That is "std", "variance", "log_std", "log_variance", or "softplus" for a value whose softplus is the
    std. The likelihood's std is `unit` times the model's, plus `min_std`.
    """

    def __init__(self, spread: str, min_std: float = 1e-6, *, unit: float | Sequence[float] = 1.0) -> None:
        super().__init__(min_std, unit=unit, dim=-1)
        self._paired_with = _checks.one_of("spread", spread, SPREADS)

    def _arguments(self) -> dict[str, Any]:
        own = {name: value for name, value in super()._arguments().items() if name != "dim"}
        return {"spread": self._paired_with, **own}


class HeteroscedasticT(_WithPredictedSpread):
    """Heavy-tailed noise that depends on the input. The outputs are those of `Heteroscedastic`.

    Without `df`, one is learned for all targets: from 3, for heavy tails, up to the normal's infinity.
    """

    prior = priors.Normal(1.5)

    def __init__(
        self,
        df: float | None = None,
        min_scale: float = 1e-6,
        *,
        unit: float | Sequence[float] = 1.0,
        dim: int | None = None,
    ) -> None:
        super().__init__(unit, dim)
        self._fixed = None if df is None else _checks.number("df", df, above=2)
        self.min_scale = _checks.number("min_scale", min_scale, at_least=0)
        if df is None:
            self.log_df_ratio = nn.Parameter(torch.zeros(1))

    @property
    def df(self) -> float:
        """The degrees of freedom."""
        return float(self._df().detach())

    def distribution(self, outputs: Tensor) -> distributions.StudentT:
        center, scale = self._center_and_spread(outputs, self.min_scale)
        return distributions.StudentT(self._df().to(outputs), center, scale, validate_args=False)

    def _df(self) -> Tensor:
        if self._fixed is not None:
            return torch.tensor(self._fixed, dtype=torch.float64)
        return _DF_FLOOR + _DF_SPAN * self.log_df_ratio[0].exp()

    def _arguments(self) -> dict[str, Any]:
        return {"df": self._fixed, "min_scale": self.min_scale, **super()._arguments()}
