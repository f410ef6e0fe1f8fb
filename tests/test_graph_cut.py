import pytest


@pytest.mark.case("graph-cut")
def test_graph_cut(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
