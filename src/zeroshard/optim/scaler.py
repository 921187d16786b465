"""A pickled scaler may name its class here."""

from zeroshard.scaler import DynamicGradScaler

__all__ = ["DynamicGradScaler"]
