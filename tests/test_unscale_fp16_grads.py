import pytest


@pytest.mark.case("unscale-fp16-grads")
def test_unscale_fp16_grads(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
