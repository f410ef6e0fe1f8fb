import pytest


@pytest.mark.case("adapter-switched")
def test_adapter_switched(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
