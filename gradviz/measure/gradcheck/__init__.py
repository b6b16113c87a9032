"""A backward pass against finite differences, or against a reference. Start at `checker.py`."""
