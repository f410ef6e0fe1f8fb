import pytest


@pytest.mark.case("replicas-part")
def test_replicas_part(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
