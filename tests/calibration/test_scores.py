import pytest

from stream_pv import Calibrator


@pytest.mark.parametrize("score", [None, True, "high", 10**400, float("nan"), [1, 2]])
def test_what_is_no_score_is_a_value_error(score):
    with pytest.raises(ValueError, match=r"score|float|size 1"):
        Calibrator().decide(score)


@pytest.mark.parametrize("score", ["3", 3, 3.0])
def test_a_number_in_any_form_is_a_score(score):
    assert Calibrator().decide(score).score == 3
