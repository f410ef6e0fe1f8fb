import pytest


@pytest.mark.case("hook-attributes")
def test_hook_attributes(result, check_cause):
    assert result.outcome == result.expected, result.account()
    # In these two, backward looks up no attribute.
    check_cause("attribute-lost" if result.variant not in ("requires-grad", "hooks-outside-checkpoint") else None)
