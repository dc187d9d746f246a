"""Goes on from an earlier posterior: its weights, its spreads and what it has pruned."""

from typing import Any, NamedTuple

import torch
from torch import nn

from dither import priors
from dither._model import LIKELIHOOD, MODEL, Values, like_of, prefixed, shape_noise_levels, unprefixed
from dither._optim._swap import release_holders
from dither._posterior import Mask, Posterior, parts_of, spread_all
from dither.errors import InputError


def check_start(start: Any) -> None:
    if not (start is None or isinstance(start, Posterior)):
        raise InputError(
            f"start must be a Posterior, got a {type(start).__name__}. Open a file with dither.load."
        )


class Start(NamedTuple):
    """A chain's last values, as whole tensors."""

    values: Values
    rho: Values
    kept: dict[str, Mask]
    likelihood: Any

    @classmethod
    def of(cls, posterior: Any, chain: int = 0) -> "Start":
        if posterior is None:
            return cls({}, {}, {}, None)
        check_start(posterior)
        parts = parts_of(posterior)
        own = parts.chains[chain % len(parts.chains)]
        kept, inner = own.masks, own.unmasked
        whole, rho = spread_all(kept, inner.fixed | inner.varying), inner.starting_rho
        return cls(whole, spread_all(kept, rho), kept, parts.likelihood)

    @torch.no_grad()
    def put_into(self, model: nn.Module, likelihood: Any) -> None:
        tensors = prefixed(MODEL, [*model.named_parameters(), *model.named_buffers()])
        values = {name: value for name, value in self.values.items() if name.startswith(MODEL)}
        shape_noise_levels(model, {name: value.shape for name, value in values.items()})
        for name, value in values.items():
            if name not in tensors or tensors[name].shape != value.shape:
                raise InputError(
                    "start= is a posterior of another architecture: the model has no "
                    f"{name.removeprefix(MODEL)!r} of shape {tuple(value.shape)}."
                )
        release_holders(tensors[name] for name in values)
        for name, value in values.items():
            tensors[name].copy_(value)
        if isinstance(likelihood, nn.Module) and type(likelihood) is type(self.likelihood):
            learned = {name for name, tensor in likelihood.named_parameters() if tensor.requires_grad}
            saved = unprefixed(LIKELIHOOD, self.values)
            # A noise level that has no shape yet would also take the saved one's dtype.
            dtype = torch.promote_types(like_of(model).dtype, torch.float32)
            own = {
                name: saved[name].to(dtype)
                for name in learned & saved.keys()
                if saved[name].is_floating_point()
            }
            likelihood.load_state_dict(own, strict=False)


def held_at_zero(prior: Any, padding: Values | None = None) -> Values:
    """Masks of the weights to which a prior gives no spread about zero, as a pruned `as_prior()` does.

    `padding` has masks of weights that have no spread without being pruned.
    """
    if not (
        isinstance(prior, priors.Normal) and isinstance(prior.std, dict) and isinstance(prior.center, dict)
    ):
        return {}
    pairs = {name: (std, prior.center.get(name)) for name, std in prior.std.items()}
    masks = {
        MODEL + name: (std == 0) & (center == 0)
        for name, (std, center) in pairs.items()
        if isinstance(std, torch.Tensor) and isinstance(center, torch.Tensor) and std.shape == center.shape
    }
    for name, rows in (padding or {}).items():
        if name in masks and masks[name].shape == rows.shape:
            masks[name] &= ~rows.to(masks[name].device)
    # A tensor that lost no weight has a mask too, since it counts towards the fraction pruned.
    return masks if any(mask.any() for mask in masks.values()) else {}
