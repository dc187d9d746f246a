"""What the examples on pretrained models share: the plain model to beat, and the table of scores."""

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from dither import metrics


@torch.no_grad()
def inputs_of(head, model, batch):
    """What the model's head is given for each row of a dict batch."""
    found = []
    with head.register_forward_pre_hook(lambda _, arguments: found.append(arguments[0].flatten(1))):
        for rows in torch.arange(len(next(iter(batch.values())))).split(64):
            model(**{name: value[rows] for name, value in batch.items() if name != "labels"})
    return torch.cat(found).double()


def plain_probabilities(model, head, train, *others):
    """Of the same head on the same features, with its weight decay chosen by cross-validation."""
    strengths = {"C": torch.logspace(-2, 3, 6).tolist()}
    search = GridSearchCV(LogisticRegression(max_iter=1000), strengths, scoring="neg_log_loss", cv=3)
    search.fit(inputs_of(head, model, train), train["labels"])
    return [torch.tensor(search.predict_proba(inputs_of(head, model, batch))) for batch in others]


def report(labels, plain, bayesian):
    """Each is a pair: for the held-out inputs, and for the unfamiliar ones."""
    entropies = [torch.special.entr(probs).sum(1) for probs in plain]
    scores = {
        "plain": [
            metrics.nll(plain[0], labels),
            metrics.accuracy(plain[0], labels),
            metrics.auroc(*entropies),
        ],
        "dither": [
            metrics.nll(bayesian[0], labels),
            metrics.accuracy(bayesian[0], labels),
            metrics.auroc(*(prediction.entropy for prediction in bayesian)),
            metrics.auroc(*(prediction.epistemic for prediction in bayesian)),
        ],
    }
    print(f"{'':8}", *(f"{name:>16}" for name in ("NLL", "accuracy", "AUROC, entropy", "AUROC, epistemic")))
    for name, row in scores.items():
        print(f"{name:8}", *(f"{value:16.3f}" for value in row))
    return scores


def adamw(model, loss, batches, epochs, lr):
    """Trains the model in place, along a cosine. `loss` takes it and a batch."""
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))
    model.train()
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
            schedule.step()
    return model.eval().requires_grad_(False)


def tempered(logits, held_out_logits, held_out_labels):
    """At the temperature that suits the held-out rows best. The classes are on axis 1."""
    temperatures = torch.logspace(-0.3, 0.7, 21)
    return logits / min(temperatures, key=lambda one: F.cross_entropy(held_out_logits / one, held_out_labels))
