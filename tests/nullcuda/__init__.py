"""A CUDA runtime that computes nothing, and the tests that run on it. See README.md."""
