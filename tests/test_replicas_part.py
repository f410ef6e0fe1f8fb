import pytest


@pytest.mark.repros_case("replicas-part")
def test_replicas_part(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
