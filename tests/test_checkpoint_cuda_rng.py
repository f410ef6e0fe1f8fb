import pytest


@pytest.mark.repros_case("checkpoint-cuda-rng")
def test_checkpoint_cuda_rng(repros_result):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
