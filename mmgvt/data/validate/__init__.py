"""Checking the labels that a format has parsed, and turning them into records."""
