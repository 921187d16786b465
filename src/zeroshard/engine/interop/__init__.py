"""What keeps torch's other tools right on a prepared model. They depend on the step, and it does not on them."""
