"""Whether a user's own loop gave the data its due weight.

A loss that is k times a row's mean NLL counts the data as k·num_data rows. The optimizer cannot tell, but
the likelihood's own gradients at the draws can. In units of a weight's spread, let C be a row's curvature,
V the variance of the rows' mean gradient over the draws, and q the prior's curvature. With N rows,

    N·C = T·(1 - q)               at the optimum of a mean-field fit with KL weight T
    N²·V = T·(N·C - q·(1 - q/T))  for a sampler at temperature T, since E[U'²] = T·E[U'']

V comes from the stiffest directions, which mix first, so a network's chain need not have converged.
"""

import math
from collections.abc import Iterator
from typing import Any

from dither._traits import Traits
from dither.diagnostics._bounds import BEARABLE_FACTOR, ERRORS
from dither.diagnostics._finding import Finding, Tensors

_ERRORS = ERRORS / 2  # for each of the errors in a ratio, which add up
_LEAST_MISFIT = 0.1
_CHECK = (
    "The loss must be the mean of the likelihood's NLL over the batch's rows, as likelihood.nll(outputs, y) "
    "is, and num_data the number of rows."
)
_TOO_LITTLE = (
    "With a mean over tokens, num_data is the number of tokens. mse_loss is not the NLL, since it lacks the "
    "noise level."
)
_TOO_MUCH = "A sum over the batch is too large, and mse_loss lacks the noise level."


def aimed_at(traits: Traits, settings: dict[str, Any]) -> float | str | None:
    """T, or the name of its schedule. A method that states none is bound by neither equation."""
    return None if traits.is_point else settings.get("kl_weight" if traits.is_density else "temperature")


def loop(
    traits: Traits,
    settings: dict[str, Any],
    own: dict[str, Any],
    tensors: Tensors,
    found: dict[str, Any],
    *,
    is_small: bool,
) -> Iterator[Finding]:
    """`own` and `tensors` are from the loop's gradients, and `found` from the likelihood's."""
    if "error" in found:
        yield Finding(f"The loop's loss could not be checked: {found['error']}")
        return
    rows, num_data, heats = found["rows"], settings["num_data"], _Heats(traits, settings, tensors, found)
    # A batch's gradient is no longer than one row's.
    longest = math.sqrt(found["row_square"])
    least_factor = own.get("gradient_norm", 0.0) / longest if longest else 0.0
    are_its_rows = not heats.are_other_rows(num_data)
    if rows > BEARABLE_FACTOR * num_data:
        # The number of batches is right for a summed loss.
        if are_its_rows and least_factor < 1 and not heats.vouch_for(rows):
            yield _wrong(
                f"num_data is {num_data:g}, but the data has {rows} rows, so the posterior is too wide. Set "
                f"num_data={rows}. If the fit never saw these rows, pass them as validation=."
            )
        return

    # The rows may be only some of the fit's, and num_data may count tokens.
    fewest_rows, most_rows = sorted([rows, num_data])
    if (bound := found.get("most_rows") or math.inf) < most_rows and (
        max(least_factor * num_data / bound, heats.narrowness(bound, is_small=is_small)) > BEARABLE_FACTOR
    ):
        yield _wrong(
            f"num_data is {num_data:g}, but the gradients of these {rows} rows cancel as if they were all "
            f"the data, so the posterior is too narrow. If they are, set num_data={rows}: a row counts once, "
            f"however many epochs there are. {_CHECK}"
        )
    elif least_factor * num_data > BEARABLE_FACTOR * most_rows:
        yield _wrong(
            f"The loop's gradients were at least {least_factor:.2g} times those of the likelihood, so the "
            f"posterior is too narrow. {_CHECK} {_TOO_MUCH}"
        )
    elif (narrow := heats.narrowness(most_rows, is_small=is_small)) > BEARABLE_FACTOR:
        yield _wrong(
            f"The posterior is too narrow for this likelihood, as if each row had counted over {narrow:.3g} "
            f"times. {_CHECK} {_TOO_MUCH}"
        )
    # With more weights than rows, draws that agree on their own rows may vary far more on others.
    elif (are_its_rows or found["weights"] < fewest_rows) and (
        wide := heats.wideness(fewest_rows)
    ) > BEARABLE_FACTOR:
        # A batch's gradient is no shorter than that of all the rows.
        shortest = math.sqrt(max(found.get("mean_square", 0.0), 0.0))
        is_short = 0 < BEARABLE_FACTOR * own.get("gradient_norm", 0.0) * num_data < shortest * fewest_rows
        if is_short or heats.can_clear_the_run():
            yield _wrong(
                f"The posterior is too wide for this likelihood, as if the data were over {wide:.3g} times "
                f"smaller. {_CHECK} {_TOO_LITTLE}"
            )
        else:
            yield Finding(
                f"The draws vary over {wide:.3g} times too much in the stiffest directions, as they often do "
                "during burn-in, and the run ended before its temperature was taken. Run longer, or pass a "
                "burn_in that the run outlasts.",
                unconverged=True,
            )
    elif num_data > BEARABLE_FACTOR * rows and not (bound < num_data and heats.vouch_for(rows)):
        yield Finding(
            f"num_data is {num_data:g}, so these {rows} rows were taken for a sample of the data. If they "
            f"are all of it, set num_data={rows}, or to the number of tokens if the loss is a mean over them."
        )


def _wrong(text: str) -> Finding:
    return Finding(text, unreliable=True)


class _Heats:
    """Each tensor's temperature by the likelihood's gradients, over the one that the run aimed at.

    Where the loop's own gradients read the same, the run is at fault and not its loss.
    """

    def __init__(self, traits: Traits, settings: dict[str, Any], own: Tensors, found: dict[str, Any]) -> None:
        self._is_mean_field, target = traits.is_density, aimed_at(traits, settings)
        self._is_scheduled = isinstance(target, str)
        self._target = 1.0 if isinstance(target, str | None) else target
        # A mean-field fit's readings allow for its KL weight already.
        self._own_unit = 1.0 if self._is_mean_field else self._target
        self._own, self._slack = own, math.exp(_ERRORS * found["row_error"])
        self._tensors = {
            name: row
            for name, row in found["tensors"].items()
            if self._target and row["curvature"] > ERRORS * row["curvature_error"]
        }

    def can_clear_the_run(self) -> bool:
        """A sampler takes no readings in burn-in, where its descent or its step may be what makes it hot."""
        return self._is_mean_field or any("kinetic" in row for row in self._own.values())

    def wideness(self, rows: float) -> float:
        """The least by which the variance is too large. The data's part alone is at most 1."""
        reached = max([1.0, *(self._read(name, 0, max) for name in self._tensors)])
        return self._hottest(rows, -_ERRORS) / self._slack / reached

    def narrowness(self, rows: float, *, is_small: bool) -> float:
        """The least by which it is too small. A loss scales all tensors, so one that is right clears it."""
        if self._is_scheduled or self._hottest(rows) > 1 / BEARABLE_FACTOR:
            return 0.0
        ratios = [0.0]
        for name, row in self._tensors.items():
            if (prior := self._own.get(name, {}).get("prior_share")) is None:
                continue
            rest = abs(prior)
            if not self._is_mean_field:
                rest = (rows * row["row_noise"] / self._target + rest / rows) / row["curvature"]
            heat = self._of_data(row, rows, _ERRORS) + rest
            # A network's spread often stays short of its equilibrium, and predicts no worse for that.
            reached = min(self._read(name, _ERRORS if is_small else -_ERRORS, min), 1.0)
            ratios.append(reached / (heat * self._slack) if heat > 0 else 0.0)
        return max(ratios)

    def vouch_for(self, rows: float) -> bool:
        """Whether the spread is right for these rows, as when num_data makes up for a loss's factor."""
        settled = all(
            "prior_share" in self._own.get(name, {}) and self._read(name, 0, min) > 1 / BEARABLE_FACTOR
            for name in self._tensors
        )
        return settled and 1 / BEARABLE_FACTOR < self._hottest(rows) < BEARABLE_FACTOR

    def are_other_rows(self, num_data: float) -> bool:
        """On rows that it never saw, a chain is off by about its spread, or by the error of its sample.

        A mean-field fit cannot tell, since its last steps leave it off on its own rows too.
        """
        rows = self._tensors.values()
        expected = sum(max(row["variation"], row["curvature"] / num_data) for row in rows)
        return not self._is_mean_field and sum(row["misfit"] for row in rows) > _LEAST_MISFIT * expected

    def _hottest(self, rows: float, errors: float = 0) -> float:
        return max((self._of_data(row, rows, errors) for row in self._tensors.values()), default=0.0)

    def _of_data(self, row: dict[str, float], rows: float, errors: float) -> float:
        if self._is_mean_field:
            return rows * (row["curvature"] + errors * row["curvature_error"]) / self._target
        variation = max(row["variation"] + errors * row["variation_error"], 0.0)
        return rows * variation / (row["curvature"] - errors * row["curvature_error"]) / self._target

    def _read(self, name: str, errors: float, pick: Any) -> float:
        row = self._own.get(name, {})
        keys = [key for key in ("balance", "configurational", "kinetic") if key in row]
        return pick(
            ((row[key] + errors * row.get(f"{key}_error", 0)) / self._own_unit for key in keys), default=1.0
        )
