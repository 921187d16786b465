"""Tells a slow rank from one that has died, stalled or gone another way, and names the fault."""
