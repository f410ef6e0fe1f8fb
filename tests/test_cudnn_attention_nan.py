import pytest


@pytest.mark.repros_case("cudnn-attention-nan")
def test_cudnn_attention_nan(repros_result):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
