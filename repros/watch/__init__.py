"""Stands between the user and torch, and turns what happens into events. It diagnoses nothing."""
