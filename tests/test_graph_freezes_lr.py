import pytest


@pytest.mark.repros_case("graph-freezes-lr")
def test_graph_freezes_lr(repros_result):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
