import pytest


@pytest.mark.case("fp16-attention-overflow")
def test_fp16_attention_overflow(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
