"""Reproduce PyTorch training failures, verify their fixes, and find the release or line at fault.

PYTEST_DONT_REWRITE: pytest would otherwise warn whenever a program has imported this package before starting it.
"""

from repros.explainer import Explanation, explain

__all__ = ["Explanation", "explain"]
__version__ = "0.1.0"
