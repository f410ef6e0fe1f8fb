"""Ranks wait in different collectives, or one never comes."""

from repros.explainer.detectors.collective_mismatch.detector import Detector

__all__ = ["Detector"]
