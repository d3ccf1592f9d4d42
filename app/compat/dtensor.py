"""Which part of a whole tensor a DTensor holds on this rank."""

from torch.distributed.tensor import DTensor


def local_slices(tensor: DTensor) -> tuple[slice, ...]:
    """For any placements. The public `distribute_tensor` would first copy all of a tensor to the GPU."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
