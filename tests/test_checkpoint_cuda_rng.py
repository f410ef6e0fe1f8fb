import pytest


@pytest.mark.case("checkpoint-cuda-rng")
def test_checkpoint_cuda_rng(result):
    assert result.outcome == result.expected, result.account()
