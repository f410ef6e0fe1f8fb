import pytest


@pytest.mark.repros_case("fused-adam-layout")
def test_fused_adam_layout(repros_result):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
