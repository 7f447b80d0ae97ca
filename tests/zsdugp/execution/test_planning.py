import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from zsdugp.execution.planning import get_slices_per_batch, plan_batches


@given(
    slice_count=st.integers(1, 400),
    size=st.integers(8, 512),
    device=st.sampled_from(["cpu", "cuda"]).map(torch.device),
    max_sample_count=st.integers(1, 2**28) | st.just(math.inf),
    merges_batches=st.booleans(),
)
def test_tasks_cover_all_slices_in_whole_batches_within_the_memory_limit(
    slice_count, size, device, max_sample_count, merges_batches
):
    shape = torch.Size([slice_count, 1, 8, 1, size, size])
    tasks = plan_batches(shape, device, max_sample_count, merges_batches)
    assert [index for task in tasks for index in task] == list(range(slice_count))
    assert all(len(task) == 1 or len(task) * shape[1:].numel() <= max_sample_count for task in tasks)
    batch_size = len(plan_batches(shape, device, max_sample_count, False)[0])
    assert batch_size <= get_slices_per_batch(device, shape[1:].numel())
    assert all(task.start % batch_size == 0 for task in tasks)
