import pytest


@pytest.mark.repros_case("graph-cut")
def test_graph_cut(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
