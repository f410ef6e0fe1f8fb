"""A NaN or inf reaches the loss or the weights, or GradScaler never gets to step."""

from repros.explainer.detectors.non_finite.detector import Detector

__all__ = ["Detector"]
