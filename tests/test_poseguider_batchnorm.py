import pytest


@pytest.mark.repros_case("poseguider-batchnorm")
def test_poseguider_batchnorm(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
