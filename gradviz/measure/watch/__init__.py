"""Following a training run from hooks, without changing it."""
