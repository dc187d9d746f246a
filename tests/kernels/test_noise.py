import math

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from dither import _updates
from dither._kernels._noise import BLOCK, derive_key, noise_blocks, noise_like
from dither._kernels.fused._philox import philox

SIZE = 2_000_000
KEY = derive_key(0)
# Every bound below is passed by chance less than once in 100,000.
Z, P = 4.5, 1e-5
EXACT = {_updates.NORMAL: stats.norm(), _updates.LAPLACE: stats.laplace(scale=math.sqrt(0.5))}
kinds = pytest.mark.parametrize("kind", EXACT, ids=["normal", "laplace"])


def noise(kind=_updates.NORMAL, key=KEY, tensor=0, tick=0, size=SIZE):
    return noise_like(torch.empty(size), _updates.Noise(kind, key, tensor, tick)).double().numpy()


def assert_independent(one, other):
    for a, b in ((one, other), (abs(one), abs(other)), (one**2, other)):
        assert abs(np.corrcoef(a, b)[0, 1]) < Z / math.sqrt(len(one))
    edges = stats.norm.ppf(np.arange(1, 16) / 16)
    cells = np.bincount(16 * np.searchsorted(edges, one) + np.searchsorted(edges, other), minlength=256)
    assert stats.chisquare(cells).pvalue > P


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [  # the Random123 library's known answers for seven rounds
        ([0] * 6, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        ([0xFFFFFFFF] * 6, [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0],
            [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A],
        ),
    ],
)
def test_philox_gives_the_published_answers(inputs, expected):
    call = numba.njit(lambda a, b, c, d, e, f: philox(a, b, c, d, e, f))
    assert list(call(*np.array(inputs, np.uint64))) == expected


@kinds
def test_the_distribution_and_its_moments(kind):
    values, exact = noise(kind), EXACT[kind]
    assert stats.kstest(values, exact.cdf).pvalue > P

    def moment(power):
        if power % 2:
            return 0
        return (
            math.prod(range(1, power, 2))
            if kind == _updates.NORMAL
            else math.factorial(power) / 2 ** (power / 2)
        )

    for power in range(1, 7):
        error = math.sqrt((moment(2 * power) - moment(power) ** 2) / SIZE)
        assert abs((values**power).mean() - moment(power)) < Z * error


@kinds
def test_both_tails(kind):
    chances = np.array([1e-2, 1e-3, 1e-4, 1e-5, 1e-6])
    counts, rounds = np.zeros((2, len(chances)), int), 20
    for tick in range(rounds):
        values = noise(kind, tick=tick)
        far = values[abs(values) > EXACT[kind].isf(chances[0])]
        counts += [(sign * far[:, None] > EXACT[kind].isf(chances)).sum(0) for sign in (1, -1)]
    low, high = stats.binom.interval(1 - P, rounds * SIZE, chances)
    assert ((low <= counts) & (counts <= high)).all()


@pytest.mark.parametrize(
    "other",
    [{"tensor": 1}, {"tensor": 256}, {"tick": 1}, {"tick": 2**31}, {"tick": 2**32}, {"key": derive_key(1)}],
    ids=str,
)
def test_tensors_steps_and_seeds_are_independent(other):
    assert_independent(noise(), noise(**other))


@pytest.mark.parametrize("lag", [1, 2, 256, 512, 768, 1024])
def test_elements_are_independent(lag):
    """The lags are those at which elements share a counter, a Box-Muller pair or a lane."""
    pairs = noise()[: SIZE // (2 * lag) * 2 * lag].reshape(-1, 2, lag)
    assert_independent(pairs[:, 0].ravel(), pairs[:, 1].ravel())


@pytest.mark.parametrize("along", ["tick", "tensor"])
def test_one_weight_is_white_along_steps_and_tensors(along):
    series = np.stack([noise(size=100, **{along: index}) for index in range(4000)])
    assert stats.kstest(series.ravel(), "norm").pvalue > P
    assert_independent(series[::2].ravel(), series[1::2].ravel())
    # A sampler adds the noise up, so the sums must have the right variance too.
    assert stats.kstest(series.reshape(-1, 100, 100).sum(1).ravel() / 10, "norm").pvalue > P


@kinds
@pytest.mark.parametrize("size", [0, 1, 255, 256, 257, 513, 1023, 1024, 1025, 1300])
def test_an_element_does_not_depend_on_the_tensors_size(kind, size):
    np.testing.assert_allclose(noise(kind, size=size), noise(kind, size=2048)[:size], rtol=1e-6, atol=1e-6)


def test_keys_tell_their_parts_apart():
    assert (
        len({derive_key(*parts) for parts in [(0,), (0, 0), (1,), (0, 1), (1, 0), (2**32,), (0, 0, 0)]}) == 7
    )


@kinds
@settings(max_examples=25, deadline=None, derandomize=True)
@given(key=st.integers(0, 2**63 - 1), tensor=st.integers(0, 2**31), tick=st.integers(0, 2**40))
def test_torch_makes_the_kernels_stream(kind, key, tensor, tick):
    blocks = torch.tensor([[2], [0], [1]])
    made = noise_blocks(_updates.Noise(kind, key, 0, tick), torch.full_like(blocks, tensor), blocks)
    expected = noise(kind, key, tensor, tick, 3 * BLOCK).reshape(3, BLOCK)[[2, 0, 1]]
    # A few roundings of a float32 on values of up to about 5.
    np.testing.assert_allclose(made.numpy(), expected, rtol=0, atol=5e-6)
