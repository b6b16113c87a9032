"""A training run as plain data."""
