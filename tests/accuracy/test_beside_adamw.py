"""One seed of a few problems from benchmarks/defaults.py."""

import pytest

from benchmarks.default_problems import PROBLEMS
from benchmarks.defaults import own_scores, rival_scores

SOME = ("wine, 30", "circles, 60", "linear, 40", "friedman, 100", "digits, 12, trained")


def test_the_problems_span_what_the_docs_say():
    assert len({problem.label for problem in PROBLEMS}) == len(PROBLEMS) == 43
    assert {len(problem.hidden) + 1 for problem in PROBLEMS} == {1, 2, 3, 4, 5}
    assert (min(rows := [problem.rows for problem in PROBLEMS]), max(rows)) == (12, 20_000)


@pytest.mark.slow
@pytest.mark.parametrize("problem", [one for one in PROBLEMS if one.label in SOME], ids=lambda one: one.label)
def test_the_default_fit_is_ok_and_keeps_up(problem):
    own, rival = own_scores(problem, 0), rival_scores(problem, 0)
    assert own["ok"], own["warnings"]
    # One seed on so few rows is rough, so this only asks for most of AdamW's gain over a constant.
    assert (own["dither"] - rival["constant"]) / (rival["adamw"] - rival["constant"]) > 0.75
