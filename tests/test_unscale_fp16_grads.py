import pytest


@pytest.mark.repros_case("unscale-fp16-grads")
def test_unscale_fp16_grads(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
