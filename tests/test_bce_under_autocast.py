import pytest


@pytest.mark.case("bce-under-autocast")
def test_bce_under_autocast(result):
    assert result.outcome == result.expected, result.account()
