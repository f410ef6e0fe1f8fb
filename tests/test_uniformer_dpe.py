import pytest


@pytest.mark.repros_case("uniformer-dpe")
def test_uniformer_dpe(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
