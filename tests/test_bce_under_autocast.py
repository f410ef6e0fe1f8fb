import pytest


@pytest.mark.repros_case("bce-under-autocast")
def test_bce_under_autocast(repros_result):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
