"""Threads and pipes that carry small messages between ranks."""
