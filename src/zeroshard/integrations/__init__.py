"""zeroshard under other libraries. docs/reference/frameworks.md is the manual.

Each module needs its extra, so this package imports none of them.
"""
