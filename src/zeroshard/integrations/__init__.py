"""zeroshard under other libraries. docs/integrations.md and docs/drop-in.md are the manual.

Each module needs its extra, so this package imports none of them.
"""
