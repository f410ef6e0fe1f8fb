import pytest


@pytest.mark.case("ddp-unused-parameter")
def test_ddp_unused_parameter(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
