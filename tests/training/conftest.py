import pytest
import torch

import dither


@pytest.fixture
def fit():
    """`dither.fit` for a short run that relies on no default."""
    settings = {
        "likelihood": "gaussian",
        "method": "sghmc",
        "prior": dither.priors.Normal(1.0),
        "epochs": 3,
        "batch_size": 4,
        "chains": 1,
        "lr": 1e-3,
        "seed": 0,
        "progress": False,
    }
    return lambda model, data, **options: dither.fit(model, data, **settings | options)


@pytest.fixture
def assert_same():
    """Two posteriors agree to the bit, in their weights, buffers and noise levels."""

    def check(first, second):
        x = torch.linspace(-1, 1, 6).reshape(2, 3)
        torch.testing.assert_close(first.sample(None), second.sample(None), rtol=0, atol=0)
        assert torch.equal(first.predict(x, None).std, second.predict(x, None).std)
        assert torch.equal(first.outputs(x, None), second.outputs(x, None))

    return check
