"""zeroshard beside its peers: step time and peak memory. Run `python -m benchmarks --help` from the project's root."""
