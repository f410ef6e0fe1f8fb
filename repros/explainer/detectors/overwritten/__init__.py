"""Backward read a saved tensor that had been written to."""

from repros.explainer.detectors.overwritten.detector import Detector

__all__ = ["Detector"]
