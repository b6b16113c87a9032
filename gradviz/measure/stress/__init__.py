"""The trials of `stress`."""
