"""Sharded checkpoints, and exports of whole weights. docs/checkpoints.md describes the format."""
