"""The founding results of Bayesian deep learning, reproduced with dither's public interface.

Each experiment is a module with a `main(run)`. The first line of its docstring is its claim.
"""

EXPERIMENTS = [
    "headline",
    "protocol",
    "mnist",
    "mnist-tuning",
    "pruning",
    "curve",
    "mushroom",
    "kl",
    "criticisms",
    "mode",
    "langevin",
    "sgd-noise",
    "mixture",
    "a9a",
    "double-well",
    "correlated",
    "chen-mnist",
]
