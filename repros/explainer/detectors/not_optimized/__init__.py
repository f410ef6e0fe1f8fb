"""Parameters get gradients, and never move."""

from repros.explainer.detectors.not_optimized.detector import Detector

__all__ = ["Detector"]
