"""Gradients are clipped while GradScaler's scale is still on them."""

from repros.explainer.detectors.scaled_gradients.detector import Detector

__all__ = ["Detector"]
