"""The tensor subclass that stands for a whole tensor, and the rules for operations on it."""
