import pytest

import dither

OPTIONS = {
    "map": (dither.MAP, {"lr": 0.01}),
    "bbb": (dither.BayesByBackprop, {"lr": 0.01, "init_std": 0.3}),
    "sgld": (dither.SGLD, {"lr": 0.01, "burn_in": 0, "thin": 1}),
}


@pytest.fixture
def train():
    """Takes a few steps in an ordinary loop and returns the optimizer."""

    def train(model, x, y, method="sgld", likelihood="gaussian", steps=6, **options):
        kind, defaults = OPTIONS[method]
        optimizer = kind(
            model,
            num_data=len(y),
            prior=dither.priors.Normal(1.0),
            likelihood=likelihood,
            **defaults | options,
        )
        for _ in range(steps):
            optimizer.zero_grad()
            outputs = model(*x) if isinstance(x, tuple) else model(x)
            optimizer.likelihood.nll(outputs, y).backward()
            optimizer.step()
        return optimizer

    return train
