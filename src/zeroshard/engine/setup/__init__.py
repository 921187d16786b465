"""What `prepare` does with a model before it has an engine: the plan of its buckets, and their first values."""
