import pytest


@pytest.mark.case("uniformer-dpe")
def test_uniformer_dpe(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause(blames=result.variant != "compiled")
