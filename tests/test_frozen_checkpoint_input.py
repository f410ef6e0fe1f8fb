import pytest


@pytest.mark.repros_case("frozen-checkpoint-input")
def test_frozen_checkpoint_input(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
