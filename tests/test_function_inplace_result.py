import pytest


@pytest.mark.repros_case("function-inplace-result")
def test_function_inplace_result(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
