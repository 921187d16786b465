"""Arithmetic without tensors: how parameters are divided into buckets and shards, and how many bytes those take."""
