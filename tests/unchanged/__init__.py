"""Scripts that know nothing of zeroshard, run under the drop-in and under DDP or DeepSpeed.

See docs/internals/testing.md.
"""
