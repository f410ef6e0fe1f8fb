import pytest


@pytest.mark.case("sqrt-of-zero")
def test_sqrt_of_zero(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
