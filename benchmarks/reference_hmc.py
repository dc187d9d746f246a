"""Exact HMC for a one-layer ReLU network under `Hierarchical()`, sharing no code with dither.

Hand-written gradients make millions of steps affordable, and an error in dither cannot hide in both.
Each tensor has a normal prior whose scale is half-Cauchy(1); a learned log noise level is N(0, 10²).
"""

import numba
import numpy as np

HIDDEN, LEAPFROG_STEPS, WARM_UP_SHARE, TARGET_ACCEPTANCE = 50, 100, 0.25, 0.7


@numba.njit(fastmath=True)
def forward(x, flat, ends):
    hidden = x @ flat[: ends[0]].reshape(x.shape[1], HIDDEN)
    bias = flat[ends[0] : ends[1]]
    for row in range(len(x)):
        for unit in range(HIDDEN):
            hidden[row, unit] = max(hidden[row, unit] + bias[unit], np.float32(0))
    return hidden, hidden @ flat[ends[1] : ends[2]].reshape(HIDDEN, -1) + flat[ends[2] : ends[3]]


@numba.njit(fastmath=True)
def energy_and_gradient(x, y, flat, ends):
    """Of the data term. The last entry of `flat` is the log noise level, unused in classification."""
    hidden, outputs = forward(x, flat, ends)
    gradient, energy = np.zeros_like(flat), 0.0
    if outputs.shape[1] == 1:
        residual = outputs[:, 0].astype(np.float64) - y
        precision = np.exp(-2.0 * flat[-1])
        squares = (residual**2).sum() * precision
        energy, gradient[-1] = squares / 2 + len(y) * np.float64(flat[-1]), len(y) - squares
        outputs[:, 0] = residual * precision
    else:
        for row in range(len(y)):
            logits, label = outputs[row], int(y[row])
            top, total = logits.max(), np.float32(0)
            energy += top - logits[label]
            for k in range(len(logits)):
                logits[k] = np.exp(max(logits[k] - top, np.float32(-40)))
                total += logits[k]
            energy += np.log(total)
            logits /= total
            logits[label] -= 1
    back = outputs @ flat[ends[1] : ends[2]].reshape(HIDDEN, -1).T
    by_bias = gradient[ends[0] : ends[1]]
    for row in range(len(x)):
        for unit in range(HIDDEN):
            back[row, unit] = back[row, unit] if hidden[row, unit] > 0 else np.float32(0)
            by_bias[unit] += back[row, unit]
    gradient[: ends[0]] = (x.T @ back).ravel()
    gradient[ends[1] : ends[2]] = (hidden.T @ outputs).ravel()
    gradient[ends[2] : ends[3]] = outputs.sum(0)
    return energy, gradient


@numba.njit
def trajectory(x, y, start, ends, precision, step, momentum):
    """The end of the leapfrog path, the data's gradient there, and the rise in total energy."""
    flat, half = start.copy(), np.float32(0.5)
    energy, gradient = energy_and_gradient(x, y, flat, ends)
    before = energy + (precision * flat.astype(np.float64) ** 2 + momentum**2).sum() / 2
    for _ in range(LEAPFROG_STEPS):
        momentum -= half * step * (gradient + precision * flat)
        flat += step * momentum
        energy, gradient = energy_and_gradient(x, y, flat, ends)
        momentum -= half * step * (gradient + precision * flat)
    after = energy + (precision * flat.astype(np.float64) ** 2 + momentum**2).sum() / 2
    return flat, gradient, after - before


def run_chain(x, y, held_out_x, outputs, gradients, seed):
    """After warm-up: each trajectory's held-out outputs and noise level, and the acceptance rate."""
    rng = np.random.default_rng(seed)
    sizes = np.array([x.shape[1] * HIDDEN, HIDDEN, HIDDEN * outputs, outputs, 1])
    ends, starts = sizes.cumsum(), sizes.cumsum() - sizes
    variance, curvature = np.array([0.1, 0.1, 0.1, 0.1, 100.0]), np.full(5, float(len(y)))
    flat = rng.normal(0, 0.2, ends[-1]).astype(np.float32)
    total, log_step = gradients // LEAPFROG_STEPS, np.log(0.02)
    warm_up = int(total * WARM_UP_SHARE)
    draws, noise, accepted = [], [], []
    for index in range(total):
        lengths = np.exp(log_step) * rng.uniform(0.5, 1.5) / np.sqrt(curvature + 1 / variance)
        precision, step = (np.repeat(values, sizes).astype(np.float32) for values in (1 / variance, lengths))
        momentum = rng.standard_normal(len(flat), dtype=np.float32)
        proposal, gradient, rise = trajectory(x, y.astype(np.float64), flat, ends, precision, step, momentum)
        chance = np.exp(-max(rise, 0)) if np.isfinite(rise) else 0.0
        if rng.random() < chance:
            flat = proposal
            if index < warm_up:
                curvature += 0.05 * (np.add.reduceat(gradient.astype(float) ** 2, starts) / sizes - curvature)
        # A half-Cauchy scale is an inverse gamma whose rate is inverse gamma too.
        rate = rng.exponential(size=4) / (1 + 1 / variance[:4])
        squares = np.add.reduceat(flat.astype(float) ** 2, starts)[:4]
        variance[:4] = (rate + squares / 2) / rng.gamma((sizes[:4] + 1) / 2)
        if index < warm_up:
            log_step += (chance - TARGET_ACCEPTANCE) * (0.3 if index < warm_up // 2 else 0.05)
        else:
            draws.append(forward(held_out_x, flat, ends)[1])
            noise.append(np.exp(flat[-1]))
            accepted.append(chance)
    return np.array(draws), np.array(noise), float(np.mean(accepted))
