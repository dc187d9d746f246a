"""Opens what dither saved."""

from typing import Any

import torch
from torch import nn

from dither import _archive
from dither._distributed import inner_module
from dither._posterior import Posterior, parts_from_tree
from dither._replacing import PathLike
from dither.errors import FileError, InputError

__all__ = ["load"]


@torch.inference_mode(False)
def load(
    path: PathLike,
    model: nn.Module | None = None,
    *,
    likelihood: Any = None,
    family: Any = None,
    on_disk: bool = False,
) -> Any:
    """Opens a saved posterior, estimator or agent. It never runs code from the file.

    An estimator's file is complete, so it takes `path` alone. So is an agent's, unless it was given a model.

    Args:
        path: The file.
        model: A module of the same architecture, with the same frozen weights. It is left as it is.
        likelihood: Needed if the posterior has a likelihood of your own class.
        family: Needed if Bayes by Backprop used a family of your own class.
        on_disk: Leave the draws in the file and page them in as they are used.
    """
    if isinstance(path, nn.Module):
        raise InputError("The file comes first: dither.load(path, model).")
    kind, tree = _archive.read_any(path, ["posterior", "table model", "bandit agent"], mapped=on_disk)
    if kind == "table model":
        if on_disk or any(given is not None for given in (model, likelihood, family)):
            raise InputError(
                f"{path} holds an estimator, which has its own network. Open it with dither.load(path) alone."
            )
        # Imported here, so that opening a posterior does not wait for pandas and scikit-learn.
        from dither._estimators import rebuild_estimator

        return rebuild_estimator(tree, path)
    if kind == "bandit agent":
        if on_disk or likelihood is not None or family is not None:
            raise InputError(f"{path} holds an agent, which takes no likelihood=, family= or on_disk=.")
        from dither.bandits import rebuild_agent

        return rebuild_agent(tree, path, model)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{path} holds weights but no code, so it needs the module too: dither.load(path, model). "
            f"Got {type(model).__name__} as the model."
        )
    try:
        return Posterior(*parts_from_tree(tree, path, inner_module(model), likelihood, family))
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise FileError(f"{path} does not have the layout of a posterior ({error!r}).") from error
