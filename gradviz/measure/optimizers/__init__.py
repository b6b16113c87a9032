"""What `stress` and `benchmark` share: building, calling, timing and weighing an optimizer."""
