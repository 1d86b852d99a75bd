"""Run under torchrun. A group that outlives the command has threads, which now and then abort the exit."""

import sys
import weakref

import torch.distributed as dist

from curvgan._cli.main import main

groups, destroy = [], dist.destroy_process_group


def noting():
    groups.append(weakref.ref(dist.group.WORLD))
    destroy()


dist.destroy_process_group = noting
assert main(["train", "--data", "ring", "--batch-size", "8", "--steps", "1", *sys.argv[1:]]) == 0
assert [group() for group in groups] == [None]
print("The group is freed.")
