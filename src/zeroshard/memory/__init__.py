"""Where bytes live: tiers, buffers and the pool."""
