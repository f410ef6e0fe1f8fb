import pytest


@pytest.mark.case("poseguider-batchnorm")
def test_poseguider_batchnorm(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
