"""The optimizer step, clipping and loss scaling."""
