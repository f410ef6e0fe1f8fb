import pytest


@pytest.mark.repros_case("triton-overwrites-saved")
def test_triton_overwrites_saved(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
