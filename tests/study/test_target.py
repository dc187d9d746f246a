import pandas as pd
import pytest

from dither._study._task import read_target
from dither.errors import InputError


def test_a_dash_in_a_target_without_zeros_is_refused_until_it_is_declared():
    refunds = pd.Series(["12.5", " - ", "3"], name="refund")
    with pytest.raises(InputError, match="can mean 0 or a missing value"):
        read_target(refunds, "regression", ())
    assert read_target(refunds, "regression", ("-",)).present.tolist() == [True, False, True]
    assert read_target(refunds.replace("3", "0"), "regression", ()).present.tolist() == [True, False, True]
