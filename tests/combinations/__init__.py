"""Random combinations of options, models and loops, held to plain PyTorch. See docs/internals/testing.md.

A seed gives a model and one to three phases. Each phase builds the model anew, with its own ranks and options, and
loads the checkpoint of the phase before. One seed in four splits the model over a mesh.
"""
