"""Predicting with a toolbox's model: its test pipeline, fast heads, and test-time augmentation."""
