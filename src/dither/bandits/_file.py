"""Rebuilds an agent from the tree in its file. docs/files.md describes the tree."""

from typing import Any

from torch import nn

from dither._distributed import inner_module
from dither._model import some_names
from dither._posterior import check_architecture, parameter_shapes
from dither.bandits import _inputs
from dither.bandits._agent import Agent
from dither.bandits._greedy import EpsilonGreedyAgent, GreedyAgent
from dither.bandits._linear import LinearThompsonAgent
from dither.bandits._network import prior_from
from dither.bandits._thompson import ThompsonAgent
from dither.errors import FileError, InputError

_BY_NAME: dict[str, Any] = {
    kind._name: kind for kind in (ThompsonAgent, GreedyAgent, EpsilonGreedyAgent, LinearThompsonAgent)
}


def rebuild_agent(tree: Any, path: Any, model: Any) -> Agent:
    given_model = isinstance(tree, dict) and tree.get("given_model")
    if given_model and not isinstance(model, nn.Module):
        raise InputError(
            f"{path} holds an agent that was given a module, so it needs that too: "
            f"dither.load(path, model). Got {type(model).__name__} as the model."
        )
    if model is not None and not given_model:
        raise InputError(f"{path} holds an agent that needs no module. Open it with dither.load(path).")
    try:
        kind, arguments, state = _BY_NAME[tree["agent"]], dict(tree["arguments"]), tree["state"]
        if given_model:
            _check_model(tree, path, inner_module(model))
            arguments["model"] = model
        if arguments.get("prior"):
            arguments["prior"] = prior_from(arguments["prior"])
        agent = kind(**arguments)
        if "buffer" in state:
            # The compiled loop would read beyond a row.
            _inputs.actions("the buffer", state["buffer"]["actions"], agent.num_actions)
        agent._load_state(state)
    except FileError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        suspect = " with this model" if given_model else ""
        raise FileError(
            f"{path} does not have the layout of an agent{suspect} ({error!r}). If a newer version of dither "
            "wrote it, upgrade."
        ) from error
    return agent


def _check_model(tree: dict[str, Any], path: Any, model: nn.Module) -> None:
    """Refuses what torch would load without a word, but with which the agent would go on differently."""
    check_architecture(path, tree["shapes"], parameter_shapes(model))
    saved = tree["state"]["learner"]["model"]
    for name, value in model.named_parameters():
        if name in saved and saved[name].dtype != value.dtype:
            raise FileError(
                f"{name!r} is {saved[name].dtype} in {path} and {value.dtype} in the model. Convert the "
                "model first."
            )
    trained = {name for name, value in model.named_parameters() if value.requires_grad}
    if differing := sorted(trained ^ set(tree["trained"])):
        raise FileError(
            f"{path} was saved with other parameters frozen. Switch requires_grad for "
            f"{some_names(differing)}."
        )
