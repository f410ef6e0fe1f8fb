import pytest


@pytest.mark.repros_case("fp16-attention-overflow")
def test_fp16_attention_overflow(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
