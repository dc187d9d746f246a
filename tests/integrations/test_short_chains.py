"""A stack's run is as long as its epochs make it, which may be too short for a self-tuned sampler."""

import pytest
import torch
from integrations import problem
from integrations.problem import X, Y

import dither


@pytest.mark.parametrize(
    ("batch_size", "lowest", "highest"), [(problem.ROWS, 0.9, 1.1), (problem.BATCH, 0, 0.9)]
)
def test_small_batches_need_a_longer_run_and_the_verdict_on_data_says_so(batch_size, lowest, highest):
    model, prior = problem.Regressions(), dither.priors.Normal(problem.PRIOR_STD)
    optimizer = dither.SGHMC(model, num_data=problem.ROWS, prior=prior, burn_in=400, thin=2, seed=0)
    while optimizer.steps < 1000:
        for rows in torch.randperm(problem.ROWS).split(batch_size):
            optimizer.zero_grad()
            problem.nll(model(X[rows]), Y[rows]).backward()
            optimizer.step()
    ratios = problem.moments(optimizer)[1].square().mean(0).sqrt() / problem.MARGINAL_STD
    assert lowest < ratios.min() and ratios.max() < highest
    if highest < 1:
        assert any("too short" in text for text in optimizer.posterior().diagnose((X, Y)).unconverged)
