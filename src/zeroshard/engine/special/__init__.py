"""What the step calls only when it meets an unusual gradient or write. These modules know nothing of the step."""
