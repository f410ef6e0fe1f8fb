import pytest


@pytest.mark.case("ddp-ready-twice")
def test_ddp_ready_twice(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
