"""Faults that show across the steps of a run. The rules look back over the kept history."""
