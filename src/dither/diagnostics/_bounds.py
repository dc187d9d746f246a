"""The bounds that several checks share, or that the commands judge by. The others are beside their checks."""

ERRORS = 4  # standard errors by which a figure must pass its bound, since there are many figures
BEARABLE_FACTOR = 2.0  # by which a variance may be off before predictions suffer
FEW_WEIGHTS = 100  # the most that a small model has

# A miss in coverage, confidence or a total that does not matter, however many rows show it.
BEARABLE_MISS, BEARABLE_TAIL_MISS = 0.05, 0.03
# Too much confidence by this much is not praised, even where the rows are too few to prove it.
WORRYING_MISS = 0.1
# The first is high, so that a sound model is seldom accused by any of the checks.
FAULT_CONFIDENCE, COMPARISON_CONFIDENCE = 0.99, 0.95
CLEARLY_MORE_LOSS = 1.1
FEW_ROWS, FEW_GROUPS = 50, 10
FEW_CASES = 10  # of the rarer of two classes
