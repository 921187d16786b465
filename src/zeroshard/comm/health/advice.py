"""The words in which a rank says what it is doing, and the fix that an error gives when two ranks differ."""

PREPARING = "zeroshard.prepare()"
EDITING = "an in-place"  # how the operation of an edit begins
WITHIN_A_STEP = "within optimizer.step()"  # how the operation of a read or a norm there ends

ONE_DEVICE_VARIANT = (
    "If the optimizer divides the parameters between the ranks, as a distributed Muon or Shampoo does, use its "
    "single-device variant: zeroshard divides the work itself."
)


def advice_for(*operations: str) -> str:
    """Return the fix for ranks that are in these operations, where they should all be in one."""
    if len(operations) > 1 and all(operation.startswith(PREPARING) for operation in operations):
        return "Pass the same config, and the same dimension of the same mesh, on every rank."
    if any(WITHIN_A_STEP in operation for operation in operations):
        return f"Within a step, every rank must work on every parameter. {ONE_DEVICE_VARIANT}"
    if sum(operation.startswith(EDITING) for operation in operations) == 1:
        return (
            "Every rank must make the same edits of weights and gradients. peft's merge_and_unload() and a moving "
            "average's copy_to() are such edits: call them on every rank, or on one rank with a copy.deepcopy of the "
            "model."
        )
    return (
        "Every rank must reach the same backward passes, optimizer steps and edits of weights or gradients, in the "
        "same order. If the ranks have unequal numbers of batches, even them out, as DistributedSampler does."
    )
