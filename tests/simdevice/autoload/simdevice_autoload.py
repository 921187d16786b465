"""With this folder on PYTHONPATH, `import torch` loads the simulator, as it loads any accelerator from outside torch.

So an unchanged program, and every process that it starts, finds the simulated device.
"""


def load() -> None:
    import simdevice  # noqa: F401
