import pytest


@pytest.mark.repros_case("flux2-checkpoint")
def test_flux2_checkpoint(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
