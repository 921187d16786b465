"""Many short random jobs, healthy or struck by a fault. `make soak` runs them, and docs/internals/testing.md says how."""
