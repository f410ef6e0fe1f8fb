import pytest


@pytest.mark.repros_case("graphed-accumulation")
def test_graphed_accumulation(repros_result):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
