"""Under the paper's own protocol, plain SGD for 600 epochs, the mixture prior errs less than a normal one.

The paper's rate of 0.001 is for a batch's summed loss. Its priors are from the paper's grid.
"""

import math
from dataclasses import replace

from dither.priors import Normal, ScaleMixture
from papers._mnist_recipes import MIXTURE, NORMAL, bayes, widths
from papers._mnist_scores import report_test, two_errors
from papers._mnist_training import BATCH, Trainer
from papers._run import Run

RATE, INIT_STD = 0.001, 0.06
EPS = 1e3  # far above any gradient, so without momentum Adam's step is SGD's at a rate of lr / eps
PRIORS = {MIXTURE: ScaleMixture(0.5, math.exp(-1), math.exp(-7)), NORMAL: Normal(math.exp(-1))}


def main(run: Run) -> None:
    trainer, width, epochs = Trainer(run), widths(run)[0], run.size(600, 3)
    run.state(width=width, epochs=epochs)
    wrong, curves = {}, {}
    for name, prior in PRIORS.items():
        recipe = bayes(RATE * EPS * BATCH, prior, 1.0, INIT_STD).but(eps=EPS, betas=(0.0, 0.999))
        network = trainer.train(replace(recipe, falls=False), width, epochs=epochs)
        wrong[name], _ = report_test(
            run, trainer, network, method=name, validation_error=network.validation["error"]
        )
        curves[name] = [100 * error for error in network.curve]
    lead = wrong[NORMAL] - wrong[MIXTURE]
    run.claim("the mixture prior's lead, in points", float(lead.mean()), at_least=two_errors(lead))

    with run.plot() as axes:
        for name, curve in curves.items():
            axes.plot(range(1, epochs + 1), curve, label=name)
        axes.set(xlabel="epoch", ylabel="validation error at the mean, %", ylim=run.size((1.1, 3.5), None))
