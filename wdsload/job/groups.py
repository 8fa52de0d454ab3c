"""The ranks that share the data, as torch.distributed knows them. Nothing here is a collective."""

import sys
from typing import TYPE_CHECKING, TypeAlias

from wdsload.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store
    from torch.distributed.device_mesh import DeviceMesh

RankGroup: TypeAlias = "ProcessGroup | DeviceMesh | None"

_DATA_DIMENSIONS = {
    *("replicate", "shard", "dp_replicate", "dp_shard"),
    *("ddp", "fsdp", "dp", "data", "inter", "intra"),
}


def has_group() -> bool:
    """Whether init_process_group has been called. It does not import torch."""
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized())


def job_store() -> "Store":
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()  # torch 2.8 has no public way to it


def members(group: RankGroup) -> list[int]:
    """The job's ranks that are in `group`, in its order. None stands for them all."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

    if not has_group():
        raise UsageError("group needs torch.distributed.init_process_group to be called first.")
    if group is None:
        return list(range(dist.get_world_size()))
    if isinstance(group, DeviceMesh):
        ranks = _mesh_members(group)
    elif isinstance(group, dist.ProcessGroup):
        ranks = dist.get_process_group_ranks(group)
    elif group == dist.GroupMember.NON_GROUP_MEMBER:
        ranks = []
    else:
        raise UsageError(f"group must be a process group or a DeviceMesh, not {group!r}.")
    if dist.get_rank() not in ranks:
        raise UsageError(
            f"Rank {dist.get_rank()} is not in the group given to load(). Give each rank the "
            "data-parallel group that it belongs to."
        )
    return ranks


def _mesh_members(mesh: "DeviceMesh") -> list[int]:
    if mesh.get_coordinate() is None:
        return []
    if mesh.ndim == 1:
        return members(mesh.get_group())
    # A whole ("dp", "tp") mesh has the shape of HSDP's, but its ranks must not all differ.
    names = [name.lower() for name in mesh.mesh_dim_names or ()]
    if len(names) != 2 or not _DATA_DIMENSIONS.issuperset(names):
        raise UsageError(
            f"This mesh has the dimensions {mesh.mesh_dim_names or mesh.shape}, but group takes "
            'only the data-parallel ones: mesh["dp"], or for HSDP mesh["replicate", "shard"]. '
            'If this is an HSDP mesh, make it with mesh_dim_names=("replicate", "shard"), or leave '
            "group out if every rank of the job is to get other samples."
        )
    return mesh.mesh.flatten().tolist()
