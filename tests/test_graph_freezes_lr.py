import pytest


@pytest.mark.case("graph-freezes-lr")
def test_graph_freezes_lr(result):
    assert result.outcome == result.expected, result.account()
