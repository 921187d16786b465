"""Compares dicts of named tensors. Options that round get a loose tolerance, and exact checks wherever those hold."""

import torch


def copied(tensors):
    """Return copies on the CPU. A state dict's own tensors go on following the weights."""
    return {name: value.detach().to("cpu", copy=True) for name, value in tensors.items()}


def as_weights(state_dict):
    """Return copies under the names that a run's results give to weights and buffers."""
    return copied({f"weight {name}": value for name, value in state_dict.items()})


def require_equal(seen, expected, what, subset=False):
    assert subset or seen.keys() == expected.keys(), f"{what}: keys differ: {sorted(seen.keys() ^ expected.keys())}"
    for name, value in seen.items():
        ours, theirs = (each.double().nan_to_num(123.0) for each in (value, expected[name]))
        assert torch.equal(ours, theirs), f"{what}: {name} differs by {(ours - theirs).abs().max():.3g}"


def require_close(seen, expected, start, is_rounded, where):
    """Compare weights by how far they have moved from `start`, and norms and outputs by their values."""
    assert seen.keys() == expected.keys(), f"{where}: keys differ: {sorted(seen.keys() ^ expected.keys())}"
    ours, theirs = ({name: side[name].double() - start.get(name, 0) for name in expected} for side in (seen, expected))

    def require(name, got, want, relative, absolute):
        assert got.shape == want.shape, f"{where}: {name} has shape {tuple(got.shape)}, not {tuple(want.shape)}"
        if name.startswith("norm") and want.isnan().all():
            return  # the step overflowed
        error, size = (got - want).norm().item(), want.norm().item()
        allowed = relative * size + absolute * want.numel() ** 0.5
        assert error <= allowed, f"{where}: {name} is off by {error:.3g} in {size:.3g}"

    tolerance = (0.5, 3e-3) if is_rounded else (2e-3, 2e-6)
    for name in expected:
        require(name, ours[name], theirs[name], *tolerance)
        if name not in start:
            require(name, ours[name], theirs[name], 0.1, 1e-2)

    # Rounding may move one small weight far, but not all of them together.
    weights = [name for name in start if start[name].is_floating_point() and "running" not in name]
    updates = [torch.cat([side[name].flatten() for name in weights]) for side in (ours, theirs)]
    require("the whole update", *updates, 0.15, 1e-5)
