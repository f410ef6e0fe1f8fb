"""Reproduce PyTorch training failures, verify their fixes, and find the release or line at fault."""

from repros.explainer import Explanation, explain

__all__ = ["Explanation", "explain"]
__version__ = "0.1.0"
