import pytest


@pytest.mark.case("offload-race")
def test_offload_race(result):
    assert result.outcome == result.expected, result.account()
