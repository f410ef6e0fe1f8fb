import pytest


@pytest.mark.repros_case("function-same-input")
def test_function_same_input(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
