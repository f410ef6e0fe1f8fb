import pytest


@pytest.mark.case("saved-tensors-twice")
def test_saved_tensors_twice(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
