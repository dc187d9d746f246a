"""How long a step each tensor can take, judged from the module's weights alone."""

import itertools
import math

from torch import Tensor

from dither._model import MODEL, has_structure, prefixed, up_to_last_learned
from dither._optim import ParameterState, TrainedParameters

_SIZE_OF_A_VECTOR = 0.1
# The changes of L trained matrices add up in the output, so each takes 1/(L + this) of a fresh one's step.
_FEWEST_SHARERS = 4
_SHARE_OF_AN_ADAPTER = 0.5


def measure_sizes(trained: TrainedParameters, params: list[ParameterState]) -> None:
    """Leaves "size" in each state, and "share", which is below 1 in what has been trained already."""
    trained.reshard()
    named = prefixed(MODEL, trained.model.named_parameters())
    own = {name: getattr(one, "_local_tensor", one).detach() for name, one in named.items()}
    # A frozen tensor may be quantised or offloaded.
    own = {name: one for name, one in own.items() if _is_plain(one)}
    # The module may hold a draw, whose noise would pass for training.
    own |= {one.name: one.spread(one.state["mean"]) for one in trained.params if one.has_spread}
    # A bias alone proves little: a later chain's is drawn anew, and so leaves torch's range.
    known = set(up_to_last_learned(own) if any(map(has_structure, own.values())) else ())
    if known:  # A trained network may end in a normalisation, whose vectors tell nothing.
        known.update(itertools.takewhile(lambda name: own[name].ndim < 2, list(own)[len(known) :]))
    sharers = sum(one.name in known and has_structure(own[one.name]) for one in trained.params)
    known.update(param.name for param in params if param.prior.center is not None)
    if trained.sharding is not None:
        known, sharers = trained.sharding.ranks.sent_by(0, (known, sharers))
    share = 1 / (sharers + _FEWEST_SHARERS) if sharers else _SHARE_OF_AN_ADAPTER
    for param in params:
        param.state["size"] = _size(param)
        param.state["share"] = share if param.name in known else 1.0


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_floating_point() and not tensor.is_meta


def _size(param: ParameterState) -> float:
    if not param.is_matrix:
        return _SIZE_OF_A_VECTOR
    # A matrix may start at zero, as an adapter's does. It gets the size that torch would have given it.
    longer_side = max(len(param.tensor), param.tensor.shape[1:].numel())
    values = param.state.get("mean", param.weights())
    return max(param.norm(values) / math.sqrt(param.size), 1 / math.sqrt(3 * longer_side))
