"""`zeroshard check`: holds zeroshard to plain PyTorch on the user's own devices and network."""
