import pytest


@pytest.mark.case("poseguider-batchnorm")
def test_poseguider_batchnorm(result, check_cause):
    assert result.outcome == result.expected, result.account()
    # Neither DDP's "ready only once" nor a recomputed scale comes from a write.
    check_cause("overwritten" if result.variant not in ("reentrant", "silent-buffer-in-checkpoint") else None)
