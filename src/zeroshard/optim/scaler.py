"""Scalers that earlier releases pickled look for their class here."""

from zeroshard.scaler import DynamicGradScaler

__all__ = ["DynamicGradScaler"]
