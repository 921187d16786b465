"""The features that an option or a kind of model turns on. They depend on the step, and it does not on them."""
