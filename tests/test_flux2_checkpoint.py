import pytest


@pytest.mark.case("flux2-checkpoint")
def test_flux2_checkpoint(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
