"""Many short random jobs, healthy or struck by a fault. `make soak` runs them. See docs/internals/testing.md."""
