"""What keeps an unusual line of PyTorch right. A steady step passes by nearly all of it."""
