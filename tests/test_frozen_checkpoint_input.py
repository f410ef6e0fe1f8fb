import pytest


@pytest.mark.case("frozen-checkpoint-input")
def test_frozen_checkpoint_input(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
