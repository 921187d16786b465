"""Control messages: how ranks agree on what to do next, and find out that one of them never will."""
