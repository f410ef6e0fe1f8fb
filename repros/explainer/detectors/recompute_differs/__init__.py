"""A checkpoint's recomputation is not its forward."""

from repros.explainer.detectors.recompute_differs.detector import Detector

__all__ = ["Detector"]
