"""Choosing the most accurate network that fits a budget, before training it."""
