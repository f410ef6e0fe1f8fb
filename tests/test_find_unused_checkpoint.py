import pytest


@pytest.mark.case("find-unused-checkpoint")
def test_find_unused_checkpoint(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
