"""TabM (Gorishniy et al. 2025) from its authors' package, with piecewise-linear embeddings.

It has 16 members of 128 units. The package's 32 of 512 would take a day on one core. pytabkit's wrapper is
not used, since it stops by a log loss that takes probabilities for logits.
"""

import copy
import itertools
import math
from typing import Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from rtdl_num_embeddings import PiecewiseLinearEmbeddings, compute_bins
from sklearn.preprocessing import OrdinalEncoder, QuantileTransformer
from tabm import TabM

MEMBERS, WIDTH, EMBEDDING, BINS = 16, 128, 8, 48
BATCH, RATE, DECAY, PATIENCE = 256, 2e-3, 3e-4, 16


class TabMModel:
    def __init__(self, categories: list[str], seed: int) -> None:
        self._categories, self._seed = categories, seed

    def fit(self, x: pd.DataFrame, y: np.ndarray, stopping: np.ndarray) -> Self:
        """The rows in `stopping` only say which epoch is kept."""
        torch.manual_seed(self._seed)
        train = x[~stopping]
        self._numbers = [name for name in x if name not in self._categories and train[name].nunique() > 1]
        if self._numbers:
            self._quantiles = QuantileTransformer(
                n_quantiles=max(len(train) // 30, 10), output_distribution="normal"
            ).fit(train[self._numbers])
        self._codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
        levels = self._codes.fit(train[self._categories]).categories_ if self._categories else []
        self._is_regression = y.dtype.kind == "f"
        if self._is_regression:
            self._mean, self._std = y.mean(), y.std()
            targets = torch.tensor((y - self._mean) / self._std).float()
        else:
            self.classes_, labels = np.unique(y, return_inverse=True)
            targets = torch.tensor(labels)
        inputs, rows = self._inputs(x), torch.tensor(~stopping).nonzero()[:, 0]
        embeddings = None
        if self._numbers:
            bins = compute_bins(inputs["x_num"][rows], BINS)
            embeddings = PiecewiseLinearEmbeddings(bins, EMBEDDING, activation=False, version="B")
        self._model = TabM.make(
            n_num_features=len(self._numbers),
            cat_cardinalities=[len(own) + 1 for own in levels],
            d_out=1 if self._is_regression else len(self.classes_),
            num_embeddings=embeddings,
            k=MEMBERS,
            d_block=WIDTH,
        )
        optimizer = torch.optim.AdamW(self._model.parameters(), RATE, weight_decay=DECAY, fused=True)
        best, best_epoch, best_state = math.inf, 0, {}
        for epoch in itertools.count():
            self._model.train()
            for batch in rows[torch.randperm(len(rows))].split(BATCH):
                outputs = self._model(**{name: values[batch] for name, values in inputs.items()})
                wanted = targets[batch, None].expand(-1, MEMBERS)
                optimizer.zero_grad()
                if self._is_regression:
                    F.mse_loss(outputs[..., 0], wanted).backward()
                else:
                    F.cross_entropy(outputs.flatten(0, 1), wanted.flatten()).backward()
                torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
                optimizer.step()
            pooled, wanted = self._pooled(x[stopping]), targets[stopping]
            loss = F.mse_loss(pooled, wanted) if self._is_regression else F.nll_loss(pooled.log(), wanted)
            if loss < best:
                best, best_epoch, best_state = float(loss), epoch, copy.deepcopy(self._model.state_dict())
            if epoch > best_epoch + PATIENCE:
                break
        self._model.load_state_dict(best_state)
        return self

    def predict(self, x: pd.DataFrame) -> np.ndarray:
        return self._pooled(x).double().numpy() * self._std + self._mean

    def predict_proba(self, x: pd.DataFrame) -> np.ndarray:
        return self._pooled(x).double().numpy()

    def _inputs(self, x: pd.DataFrame) -> dict[str, torch.Tensor]:
        inputs = {}
        if self._numbers:
            inputs["x_num"] = torch.tensor(self._quantiles.transform(x[self._numbers])).float()
        if self._categories:
            inputs["x_cat"] = torch.tensor(self._codes.transform(x[self._categories]) + 1).long()
        return inputs

    @torch.no_grad()
    def _pooled(self, x: pd.DataFrame) -> torch.Tensor:
        outputs = self._model.eval()(**self._inputs(x))
        return (outputs[..., 0] if self._is_regression else outputs.softmax(-1)).mean(1)
