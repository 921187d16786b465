"""zeroshard under Accelerate, transformers' Trainer and Lightning. docs/integrations.md is the manual.

Each module needs its extra, so this package imports none of them. They use zeroshard's public interface alone.
"""
