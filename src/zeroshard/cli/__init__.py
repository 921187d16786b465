"""The `zeroshard` command."""
