"""Predictions and their scores. This package needs only NumPy."""
