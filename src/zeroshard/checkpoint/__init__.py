"""Sharded checkpoints, and exports of whole weights. docs/internals/formats.md describes the format."""
