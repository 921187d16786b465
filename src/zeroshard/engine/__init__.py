"""Buckets, and what happens to them in forward and backward."""
