"""A trainable parameter gets no gradient, or the loss has no history."""

from repros.explainer.detectors.no_gradient.detector import Detector

__all__ = ["Detector"]
