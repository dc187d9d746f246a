"""Thompson (1933) sampling from a network's posterior."""

from dither.bandits._network import NetworkAgent


class ThompsonAgent(NetworkAgent):
    """Takes the action that is best under a draw from the posterior of a network of expected rewards.

    The network predicts rewards less their mean, over their scale, so neither needs any tuning. Now and then
    the agent retries an action that it has been passing over, and believes a wild reward only if it recurs.

    Args:
        num_features: The length of a context.
        num_actions: Actions are numbered from 0.
        model: A module that maps a batch of contexts to one value for each action. The agent trains a copy.
        method: "sghmc", "sgld", "bbb", "ivon", "vadamw", or "map", which does not explore.
        seed: By default it comes from torch's generator.
        prior: From `dither.priors`. By default a normal one, scaled to each layer's number of inputs.
        noise_std: The rewards' noise, in their own units. By default a level is learned for each action.
        temperature: The likelihood is raised to the power 1/temperature, so less explores less. By default
            from 0.1 for few features to 0.4 for many, or 1, the Bayesian posterior, if `noise_std` is given.
        draws: Act on the mean of this many draws.
        warm_up: Act at random until this many rewards have come. By default 10 for each action.
        buffer_size: How many of the latest interactions to keep and train on.
        train_every: Rewards between rounds of training. By default it grows from 1 to 16.
        steps: Steps in a round.
        batch_size: Rows in a step.
        lr: The optimizer's. By default it follows the data.
        scale_contexts: Standardise each feature. By default only for the agent's own network.
        compiled: True insists on the compiled loop, and False avoids it.
        options: `friction` for "sghmc", and `init_std` for "bbb".
    """

    _name = "thompson"
