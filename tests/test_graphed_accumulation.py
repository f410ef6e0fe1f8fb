import pytest


@pytest.mark.case("graphed-accumulation")
def test_graphed_accumulation(result):
    assert result.outcome == result.expected, result.account()
