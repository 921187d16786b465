"""The tensors that modules get in place of their parameters, and how each call on one runs."""
