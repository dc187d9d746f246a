"""At width 1,200, Bayes by Backprop errs on at most 1.32% of MNIST, and a posterior beats dropout's NLL.

The best recipes on the validation images, for longer than in `mnist`, as the mean of three seeds.
"""

import statistics

from papers._mnist_recipes import LARGE_EPS, chosen, momentum, widths
from papers._mnist_scores import report_test
from papers._mnist_training import Trained, Trainer
from papers._run import Run

PAPERS_ERROR, SEEDS, DRAWS = 1.32, 3, 100
INIT_STD = 0.02  # a longer run can absorb more noise
CYCLICAL = "cyclical SGHMC with dropout"


def main(run: Run) -> None:
    trainer, width, epochs = Trainer(run), widths(run)[-1], run.size(90, 3)
    run.state(width=width, epochs=epochs, draws=DRAWS)
    dropout = chosen(run, "dropout", width)
    recipes = {
        LARGE_EPS: (chosen(run, LARGE_EPS, width).but(init_std=INIT_STD), run.size(200, 3)),
        "dropout": (dropout, epochs),
        CYCLICAL: (momentum(0.1, 0.25, 0.003, dropout.dropout).but(cycles=3), epochs),
    }
    errors, nlls, curves = {}, {}, {}

    def score(method: str, networks: list[Trained]) -> None:
        scores = [
            report_test(run, trainer, one, DRAWS, method=method, validation_error=one.validation["error"])
            for one in networks
        ]
        errors[method], nlls[method] = (
            statistics.mean(float(rows.mean()) for rows in column) for column in zip(*scores, strict=True)
        )
        run.report(method=method, seeds=SEEDS, error=errors[method] / 100, nll=nlls[method])

    for method, (recipe, length) in recipes.items():
        score(method, networks := [trainer.train(recipe, width, seed, length) for seed in range(SEEDS)])
        curves[method] = [
            100 * statistics.mean(at) for at in zip(*(one.curve for one in networks), strict=True)
        ]
        if method != LARGE_EPS:
            held_out = trainer.data.validation
            score(
                f"{method}, calibrated",
                [
                    Trained(recipe, one.posterior.calibrate(held_out), one.curve, one.validation)
                    for one in networks
                ],
            )

    run.claim("Bayes by Backprop's mean error in %", round(errors[LARGE_EPS], 4), at_most=PAPERS_ERROR)
    saved = nlls["dropout"] - nlls[f"{CYCLICAL}, calibrated"]
    run.claim("NLL that calibrated SGHMC saves over dropout", saved, at_least=0)

    with run.plot() as axes:
        for method, curve in curves.items():
            axes.plot(range(1, len(curve) + 1), curve, label=method)
        axes.set(xlabel="epoch", ylabel="validation error of one network, %", ylim=run.size((1.1, 3.5), None))
