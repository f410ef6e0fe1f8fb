import pytest


@pytest.mark.case("pinned-buffer-refilled")
def test_pinned_buffer_refilled(result):
    assert result.outcome == result.expected, result.account()
