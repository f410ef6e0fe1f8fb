import pytest


@pytest.mark.case("cudnn-attention-nan")
def test_cudnn_attention_nan(result):
    assert result.outcome == result.expected, result.account()
