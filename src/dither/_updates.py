"""What a rule needs to update one tensor. The plain and the fused rules read the same records.

All the tensors of an update are dense and share the shape, strides, dtype and device of `weights`.
A gradient of None stands for zero: the prior and the noise still act on a weight the batch did not use.
"""

import math
from typing import NamedTuple

from torch import Tensor

# Kinds of prior and of noise. GIVEN means that the values were worked out beforehand.
FLAT, NORMAL, LAPLACE, MIXTURE, GIVEN = range(5)

# No step is longer than this many of a normal prior's standard deviations, which can shrink after tuning.
LONGEST_STEP = 0.35
# h + δ stays above this share of δ, which may fall while h is negative.
LEAST_SHARE_OF_DECAY = 1e-3


class PriorGradient(NamedTuple):
    """A prior's pull on a tensor, -∇log p(w)."""

    kind: int = FLAT
    strength: float = 0.0  # NORMAL: the precision; LAPLACE: 1/scale; MIXTURE: the wide precision
    extra: float = 0.0  # MIXTURE: the narrow precision less the wide one
    log_odds: float = 0.0  # MIXTURE: of the narrow part, at the centre
    center: Tensor | None = None
    values: Tensor | None = None  # NORMAL: a precision for each weight; GIVEN: the pull itself


class Noise(NamedTuple):
    """Names a tensor of unit-variance noise. The same name always gives the same values."""

    kind: int
    key: int  # 63 bits, from the seed and the chain
    tensor: int
    tick: int  # counts the steps or draws
    values: Tensor | None = None  # GIVEN


NO_NOISE = Noise(FLAT, key=0, tensor=0, tick=0)


class AdamRates(NamedTuple):
    step_size: float  # lr / (1 - beta1^t)
    beta1: float
    beta2: float
    debias: float  # 1 / sqrt(1 - beta2^t)
    eps: float


# Leaves the weights and the moments as they are.
STANDSTILL = AdamRates(step_size=0.0, beta1=1.0, beta2=1.0, debias=1.0, eps=1.0)


class SumOfSquares(NamedTuple):
    """Returns the sum of squares."""

    weights: Tensor


class Fill(NamedTuple):
    weights: Tensor
    noise: Noise


class Adam(NamedTuple):
    weights: Tensor
    gradient: Tensor | None
    first: Tensor
    second: Tensor
    prior: PriorGradient
    prior_scale: float  # 1/N
    clip: float
    rates: AdamRates
    growth: float = 0.0  # lengthens a weight's step by 1 + growth·|w|


class Langevin(NamedTuple):
    """SGHMC, or SGLD when there is no velocity. Returns the sum of the squared moves."""

    weights: Tensor
    gradient: Tensor | None
    velocity: Tensor | None
    prior: PriorGradient
    prior_scale: float
    lr: float
    friction: float
    noise: Noise
    noise_std: float


class Preconditioned(NamedTuple):
    """`Langevin` with a step length h = sqrt(lr/N) for each weight, and the momentum p = v/h.

    p does not depend on h, so h may change between steps without heating the chain. Returns the sum of p².
    """

    weights: Tensor
    gradient: Tensor | None
    momentum: Tensor | None
    length: Tensor
    prior: PriorGradient
    prior_scale: float
    stretch: float  # multiplies h
    friction: float
    noise: Noise
    noise_std: float


class TunerProbe(NamedTuple):
    """Measures z = h·N·(u - the last step's u) for the tuner. Returns z·`probe`."""

    weights: Tensor
    gradient: Tensor | None
    length: Tensor
    prior: PriorGradient
    prior_scale: float
    last_drift: Tensor
    last_change: Tensor
    squares: Tensor  # adds up z²
    probe: Tensor
    next_probe: Tensor  # adds up z·(z·probe), one step late, since the product spans all tensors
    last_product: float


class Draw(NamedTuple):
    """A weight with ρ = -∞ gets exactly its mean."""

    weights: Tensor
    mean: Tensor
    rho: Tensor
    noise: Noise


class Variational(NamedTuple):
    """Bayes by Backprop. `weights` holds the draw made with `noise`, and gets the one of `next_noise`.

    With `draws` = 0 and `rates` = STANDSTILL the gradients are only added to the sums. Otherwise
    Adam takes their mean over that many draws. With `next_noise` = NO_NOISE `weights` is only read.
    """

    weights: Tensor
    gradient: Tensor | None
    mean: Tensor
    rho: Tensor
    mean_first: Tensor
    mean_second: Tensor
    rho_first: Tensor
    rho_second: Tensor
    mean_sum: Tensor | None
    rho_sum: Tensor | None
    prior: PriorGradient
    prior_scale: float  # kl_weight/N
    exact_kl: int
    clip: float
    draws: int
    rates: AdamRates
    rho_rates: AdamRates
    noise: Noise
    next_noise: Noise
    most_rho: float = math.inf
    direction: Tensor | None = None  # for the mean, in place of its gradient
    ahead: float = 0.0  # Nesterov's: the mean's step takes this share from the gradient, not the momentum
    kept: float = 1.0  # the share of the mean that weight decay leaves


class OnlineNewton(NamedTuple):
    """IVON. It treats `weights`, the sums and the noises as `Variational` does, and keeps ρ in step with h.

    A weight's 1 - β2 is r/(1 + r·`caution`·z²), for r = `curvature_rate` and ĥ's relative variance z².
    """

    weights: Tensor
    gradient: Tensor | None
    mean: Tensor
    rho: Tensor
    first: Tensor
    second: Tensor  # the mean of ĝ², which gives z²
    curvature: Tensor  # h
    mean_sum: Tensor | None
    curvature_sum: Tensor | None  # of ĥ - h
    prior: PriorGradient
    prior_scale: float  # 1/λ
    exact_kl: int  # the prior is normal, and so has a δ
    clip: float
    draws: int
    lr: float
    beta1: float
    debias: float  # 1/(1 - β1^t)
    square_rate: float
    curvature_rate: float
    caution: float
    least_precision: float  # a floor under 1/σ²
    clip_radius: float
    noise: Noise
    next_noise: Noise
