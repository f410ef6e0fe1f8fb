import pytest


@pytest.mark.repros_case("offload-race")
def test_offload_race(repros_result):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
