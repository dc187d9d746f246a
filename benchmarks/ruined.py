"""Runs that are ruined on purpose. None may be `ok`, and following the advice must help.

python -m benchmarks.ruined --seeds 0 1 2
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

import dither
from benchmarks.own_loops import Problem, blobs, curve, line, own_loop, softmax, tags
from dither.diagnostics import Diagnosis
from dither.likelihoods import Gaussian
from dither.priors import Flat, Normal


def fit(problem: Problem, **options: Any) -> dither.Posterior:
    settings = {"likelihood": problem.likelihood, "epochs": 1500, "batch_size": 320, "progress": False}
    return dither.fit(problem.model, problem.train, **settings | options)


def shuffled(problem: Problem, *, shuffle: bool = True) -> dither.Posterior:
    x, y = problem.train
    other = y[torch.randperm(len(y))] if shuffle else y
    return fit(problem._replace(train=(x, other)), likelihood="gaussian")


def with_outliers() -> Problem:
    problem = line()
    for _, y in problem.train, problem.test:
        y[::50] += 5 * torch.randn(len(y[::50]), 1).sign()
    return problem


def deep_blobs() -> Problem:
    layers = nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 4)
    return blobs()._replace(model=nn.Sequential(*layers))


variational = partial(own_loop, method="BayesByBackprop")
sampler = partial(own_loop, method="SGHMC", steps=900)
learned = partial(fit, likelihood="gaussian")


class Ruin(NamedTuple):
    name: str
    problem: Callable[[], Problem]
    run: Callable[..., dither.Posterior]
    fault: dict[str, Any]
    advice: str  # words of the warning
    remedy: dict[str, Any]  # what a user who follows them changes
    held_out: bool = False  # whether it takes held-out rows to show


_NLL = "mean of the likelihood's NLL"
_MAP, _BBB = {"method": "map"}, {"method": "bbb"}
_DEFAULT = {"method": "sghmc", "prior": None, "chains": 4}
RUINS = [
    Ruin("summed loss", line, variational, {"loss": "sum"}, _NLL, {"loss": "nll"}),
    Ruin("summed loss, network", partial(blobs, 80), sampler, {"loss": "sum"}, _NLL, {"loss": "nll"}),
    Ruin("mse_loss, little noise", line, sampler, {"loss": "mse", "batch_size": 320}, _NLL, {"loss": "nll"}),
    Ruin(
        "mse_loss, much noise", partial(line, noise=3.0), variational, {"loss": "mse"}, _NLL, {"loss": "nll"}
    ),
    Ruin("mse_loss, network", curve, variational, {"loss": "mse"}, _NLL, {"loss": "nll"}),
    Ruin("batches as num_data", blobs, sampler, {"num_data": 10}, "Set num_data=320", {"num_data": 320}),
    Ruin("epochs in num_data", softmax, variational, {"num_data": 76_800}, "cancel as if", {"num_data": 200}),
    Ruin(
        "rows for tokens",
        partial(tags, 64),
        sampler,
        {"loss": "tokens"},
        "number of tokens",
        {"num_data": 1024},
    ),
    Ruin("clipped outside", line, variational, {"clip": 0.3}, "Remove the clipping", {"clip": float("inf")}),
    Ruin("clipped inside", curve, learned, {"max_grad_norm": 1e-3}, "Raise it", {"max_grad_norm": 1e3}),
    Ruin(
        "still descending",
        blobs,
        sampler,
        {"lr": 1e-3, "burn_in": 0, "steps": 600},
        "Run longer, and raise burn_in",
        {"burn_in": 1200, "steps": 1800},
    ),
    Ruin("step too large", line, fit, {"method": "sgld", "lr": 0.06}, "Lower lr", {"lr": 0.01}),
    Ruin("step too small", blobs, fit, {"lr": 1e-8}, "raise lr", {"lr": 1e-2}),
    Ruin("a regression cut short", line, fit, {"epochs": 60}, "Run longer", {"epochs": 6000}),
    Ruin("a network cut short", curve, learned, {"epochs": 40}, "Run longer", {"epochs": 1500}),
    Ruin("MAP cut short", blobs, fit, _MAP | {"epochs": 10, "lr": 1e-3}, "run longer", {"epochs": 200}),
    Ruin("rate too low", blobs, fit, _BBB | {"lr": 1e-5}, "raise lr", {"lr": 3e-3}),
    Ruin(
        "KL weight too high",
        deep_blobs,
        fit,
        _BBB | {"kl_weight": 20.0, "max_std_ratio": float("inf")},  # under the cap it does no harm
        "lower kl_weight",
        {"kl_weight": 0.5},
    ),
    Ruin("prior too narrow", blobs, fit, {"prior": Normal(0.03)}, "widen the prior", {"prior": Normal(0.5)}),
    Ruin("shuffled targets", line, shuffled, {}, "targets belong", {"shuffle": False}),
    Ruin(
        "noise fixed too low",
        curve,
        fit,
        {"likelihood": Gaussian(0.01)},
        "noise level learned",
        {"likelihood": "gaussian"},
    ),
    Ruin(
        "noise fixed too high",
        line,
        fit,
        {"likelihood": Gaussian(1.0)},
        "noise level learned",
        {"likelihood": "gaussian"},
        True,
    ),
    Ruin("outliers", with_outliers, learned, {}, "student_t", {"likelihood": "student_t"}, True),
    Ruin(
        "overfitted",
        partial(blobs, 80),
        fit,
        _MAP | {"prior": Flat()},
        "Narrow the prior",
        {"prior": Normal(0.4)},
        True,
    ),
    Ruin(
        "overfitted, again",
        partial(blobs, 80),
        fit,
        _MAP | {"prior": Normal(3.0)},
        "leave the prior",
        _DEFAULT,
        True,
    ),
    Ruin(
        "intervals too narrow",
        partial(curve, 40),
        learned,
        _BBB | {"kl_weight": 0.01},
        "leave the prior",
        _DEFAULT | {"kl_weight": None},
        True,
    ),
    Ruin(
        "batches too small",
        line,
        fit,
        {"lr": 2e-3, "batch_size": 8, "epochs": 100},
        "larger batches",
        {"batch_size": 160, "epochs": 2000},
    ),
    Ruin(
        "spread still growing",
        line,
        fit,
        _BBB | {"lr": 2e-3, "init_std": 1e-5, "epochs": 2400},
        "raise lr or init_std",
        {"init_std": 1e-2},
    ),
]


class Outcome(NamedTuple):
    diagnosis: Diagnosis
    error: float


def carry_out(ruin: Ruin, seed: int, *, remedied: bool = False) -> Outcome:
    torch.manual_seed(seed)
    problem = ruin.problem()
    with warnings.catch_warnings(action="ignore", category=dither.errors.DitherWarning):
        posterior = ruin.run(problem, **ruin.fault | (ruin.remedy if remedied else {}))
    # `fit` has judged its training rows already.
    data = None if posterior.history else problem.train
    diagnosis = posterior.diagnose(data, validation=problem.test if ruin.held_out else None)
    return Outcome(diagnosis, error(posterior, problem))


def error(posterior: dither.Posterior, problem: Problem) -> float:
    """The held-out NLL. That hardly sees a regression's spread, so the log of its miss is added."""
    nll = dither.metrics.nll(posterior.predict(problem.test[0]), problem.test[1])
    if not isinstance(problem.model, nn.Linear):
        return nll
    x = problem.train[0]
    exact = problem.likelihood.std * (x.T @ x).inverse().diag().sqrt()
    return nll + float((posterior.std["weight"] / exact).log().abs().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--match", default="", help="only the runs whose name holds this text")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    print(f"{'':26}seed     ok  advised     error  remedied  ok then")
    for ruin in (ruin for ruin in RUINS if given.match in ruin.name):
        for seed in given.seeds:
            before, after = carry_out(ruin, seed), carry_out(ruin, seed, remedied=True)
            advised = any(ruin.advice in text for text in before.diagnosis.warnings)
            rows.append((before.diagnosis.ok, advised, after.error < before.error))
            print(
                f"{ruin.name:26}{seed:4}{before.diagnosis.ok!s:>7}{advised!s:>9}{before.error:10.3g}"
                f"{after.error:10.3g}{after.diagnosis.ok!s:>9}",
                flush=True,
            )
    passed, advised, helped = map(sum, zip(*rows, strict=True))
    print(f"\nOf {len(rows)} ruined runs {passed} are ok. {advised} get the advice, and it helps {helped}.")


if __name__ == "__main__":
    main()
