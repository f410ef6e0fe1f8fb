import pytest


@pytest.mark.case("cudnn-rnn-eval")
def test_cudnn_rnn_eval(result):
    assert result.outcome == result.expected, result.account()
