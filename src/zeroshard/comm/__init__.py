"""Talking to other ranks: agreement, serving shards, and moving buckets."""
