"""Problems whose posterior is known: posteriordb's three, and generated linear and logistic ones."""

import json
from typing import NamedTuple

import torch
from torch import distributions, nn

import dither


class Problem(NamedTuple):
    model: nn.Module
    data: tuple
    likelihood: object
    prior: object
    mean: torch.Tensor
    std: torch.Tensor
    params: object = None

    def fit(self, **options):
        return dither.fit(
            self.model,
            self.data,
            likelihood=self.likelihood,
            prior=self.prior,
            params=self.params,
            progress=False,
            **options,
        )

    def errors(self, posterior):
        """The worst mean's error in reference standard deviations, and the worst relative error of a std."""
        draws = posterior.sample(None)
        columns = [draws[name].flatten(1) for name in ("bias", "weight") if name in draws]
        if "log_sigma" in draws:
            columns.append(draws["log_sigma"].exp())
        values = torch.cat(columns, dim=1).double()
        mean_error = ((values.mean(0) - self.mean) / self.std).abs().max()
        return float(mean_error), float((values.std(0) / self.std - 1).abs().max())


class LinearWithNoise(nn.Linear):
    """Returns the mean and the log of the noise level."""

    def __init__(self, features, bias):
        super().__init__(features, 1, bias=bias)
        self.log_sigma = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        mean = super().forward(x)
        return torch.cat([mean, self.log_sigma.expand_as(mean)], dim=1)


class NormalWithLogStd(dither.likelihoods.Likelihood):
    def distribution(self, outputs):
        return distributions.Normal(outputs[:, 0], outputs[:, 1].exp(), validate_args=False)


def posteriordb(folder, name):
    raw = json.loads((folder / "posteriordb" / name / "data.json").read_text())
    reference = json.loads((folder / "posteriordb" / name / "reference.json").read_text())
    moments = torch.tensor(reference["mean"]).double(), torch.tensor(reference["sd"]).double()
    data = {key: torch.tensor(value, dtype=torch.float32) for key, value in raw.items()}
    if name.startswith("wells"):
        x = torch.stack([data["dist"] / 100, data["arsenic"]], dim=1)
        return Problem(nn.Linear(2, 1), (x, data["switched"]), "bernoulli", dither.priors.Flat(), *moments)
    if name.startswith("kidiq"):
        x, y = torch.stack([data["mom_hs"], data["mom_iq"]], dim=1), data["kid_score"]
        model, prior, sigma = (
            LinearWithNoise(2, bias=True),
            dither.priors.Flat(),
            distributions.HalfCauchy(2.5),
        )
    else:
        x, y = data["X"], data["y"]
        model, prior, sigma = (
            LinearWithNoise(5, bias=False),
            dither.priors.Normal(10.0),
            distributions.HalfNormal(10.0),
        )
    others = [name for name, _ in model.named_parameters() if name != "log_sigma"]
    groups = [
        {"params": others},
        # The second term is the Jacobian of the log scale.
        {"params": "log_sigma", "prior": lambda log_sigma: sigma.log_prob(log_sigma.exp()) + log_sigma},
    ]
    return Problem(model, (x, y), NormalWithLogStd(), prior, *moments, groups)


POSTERIORDB = ["kidiq-kidscore_momhsiq", "sblrc-blr", "wells_data-wells_dist100ars_model"]
PRIOR_STD, NOISE_STD = 100.0, 0.5


def generated(kind, rows, seed=0):
    """Five correlated columns with scales from 0.01 to 100, each of which matters about as much."""
    generator = torch.Generator().manual_seed(seed)
    scales = torch.logspace(-2, 2, 5)
    x = (torch.randn(rows, 5, generator=generator) + 0.5 * torch.randn(rows, 1, generator=generator)) * scales
    signal = x @ (torch.tensor([0.8, -0.6, 0.5, 0.7, -0.9]) / scales) + 0.3
    design = torch.cat([torch.ones(rows, 1), x], dim=1).double()
    prior = dither.priors.Normal(PRIOR_STD)
    if kind == "linear":
        y = signal + NOISE_STD * torch.randn(rows, generator=generator)
        covariance = torch.linalg.inv(design.T @ design / NOISE_STD**2 + torch.eye(6) / PRIOR_STD**2)
        moments = covariance @ design.T @ y.double() / NOISE_STD**2, covariance.diagonal().sqrt()
        return Problem(nn.Linear(5, 1), (x, y), dither.likelihoods.Gaussian(NOISE_STD), prior, *moments)
    y = (torch.rand(rows, generator=generator) < torch.sigmoid(signal)).float()
    return Problem(
        nn.Linear(5, 1), (x, y), "bernoulli", prior, *_logistic_moments(design, y.double(), generator)
    )


def _logistic_moments(design, y, generator):
    """By importance sampling around the Laplace approximation, which is itself exact for many rows."""
    mode = torch.zeros(6, dtype=torch.float64)
    for _ in range(25):
        p = torch.sigmoid(design @ mode)
        covariance = torch.linalg.inv(design.T * (p * (1 - p)) @ design + torch.eye(6) / PRIOR_STD**2)
        mode += covariance @ (design.T @ (y - p) - mode / PRIOR_STD**2)
    if len(y) >= 10_000:
        return mode, covariance.diagonal().sqrt()
    noise = torch.randn(50_000, 6, generator=generator, dtype=torch.float64)
    draws = mode + 1.3 * noise @ torch.linalg.cholesky(covariance).T
    log_likelihood = torch.cat(
        [nn.functional.logsigmoid(part @ design.T * (2 * y - 1)).sum(1) for part in draws.split(2000)]
    )
    weights = (log_likelihood - (draws / PRIOR_STD).square().sum(1) / 2 + noise.square().sum(1) / 2).softmax(
        0
    )
    mean = weights @ draws
    return mean, (weights @ (draws - mean) ** 2).sqrt()
