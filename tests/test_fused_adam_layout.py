import pytest


@pytest.mark.case("fused-adam-layout")
def test_fused_adam_layout(result):
    assert result.outcome == result.expected, result.account()
