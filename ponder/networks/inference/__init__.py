"""Predicting without a framework's overhead. Nothing here knows any framework."""
