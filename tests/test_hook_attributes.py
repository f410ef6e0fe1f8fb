import pytest


@pytest.mark.case("hook-attributes")
def test_hook_attributes(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
