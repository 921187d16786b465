"""The tensor subclass that stands for a whole tensor, and the rules for operations on it."""

from zeroshard.tensor import dispatch
from zeroshard.tensor.sharded import ShardedTensor

# The class needs its rules, and the rules make instances of the class. This is the one place where the two are joined.
ShardedTensor.rules = staticmethod(dispatch.dispatch)  # type: ignore[assignment]
