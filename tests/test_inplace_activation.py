import pytest


@pytest.mark.case("inplace-activation")
def test_inplace_activation(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
