import pytest


@pytest.mark.repros_case("pinned-buffer-refilled")
def test_pinned_buffer_refilled(repros_result):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
