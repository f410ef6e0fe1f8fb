import pytest


@pytest.mark.repros_case("cudnn-rnn-eval")
def test_cudnn_rnn_eval(repros_result):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
