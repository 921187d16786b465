"""What `zeroshard demo` runs: a small byte-level GPT, trained through the public API alone."""
