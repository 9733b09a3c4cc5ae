"""The tests on the fake GPU fail when swarm has a fault that only a GPU would show."""

from functools import partial

import pytest

from tests.fake_gpu import test_jobs, test_memory
from tests.fake_gpu.device import Card
from tests.fake_gpu.test_jobs import CUDA, LEAN, MPS

LEARNS = test_jobs.test_a_job_learns_as_on_the_cpu_and_waits_once_a_step

# The function, its right and wrong source, the test that must notice, and what that then raises.
FAULTS = {
    "a tensor on the host": (
        (
            "swarm.recipes.text.models.llama:rope_tables",
            "arange(time, dtype=torch.float32, device=device)",
            "arange(time)",
        ),
        partial(LEARNS, job="llama", card=CUDA),
        (RuntimeError, "same device"),
    ),
    "float64 on MPS": (
        (
            "swarm.trainer.micro_batches:MicroBatchRunner._fetch_scalars",
            "(scalars).tolist",
            "(scalars).double().tolist",
        ),
        partial(LEARNS, job="gpt", card=MPS),
        (TypeError, "float64"),
    ),
    "a generator on the host": (
        ("swarm.optim.gradient:StochasticRounder.__init__", "Generator(device)", "Generator()"),
        partial(test_jobs.test_a_memory_option_keeps_the_loss_and_adds_no_wait, card=CUDA, job="llama", options=LEAN),
        (RuntimeError, "generator"),
    ),
    "a wait for the norm": (
        ("swarm.optim.gradient:StepGradient.must_skip", "(self.may_overflow or self.norm.is_cpu) and ", ""),
        partial(LEARNS, job="gpt", card=CUDA),
        (AssertionError, "must_skip"),
    ),
    "a read before the copy has arrived": (
        ("swarm.sync.pinned:HostVector.joined", "torch.cuda.synchronize(self._device)", "pass"),
        test_memory.test_an_offloaded_vector_is_whole_when_the_host_reads_it,
        (AssertionError, "=="),
    ),
    "a commit that misses the mirror": (
        ("swarm.sync.weight_codec:DeviceWeightCodec.apply_commit", "self._down.assign(change, self._mirror)", "pass"),
        partial(LEARNS, job="gpt", card=CUDA),
        (AssertionError, "approx"),
    ),
    "a launch for each tensor": (
        ("swarm.optim.gradient:chunks", "at != stop or", "True or"),
        partial(test_jobs.test_state_in_bf16_or_on_the_host_costs_few_launches, options=LEAN),
        (AssertionError, "1.1"),
    ),
    "state that is allocated late": (
        ("swarm.optim.inner:_allocate_state", 'if built_in.defaults.get("momentum", True) else', "if False else"),
        partial(
            test_memory.test_state_that_does_not_fit_goes_to_the_host,
            copies=3.5,
            expected=[("for the optimizer's state", "--offload optimizer")],
        ),
        (AssertionError, "optimizer's step"),
    ),
    "no cap on the allocator": (
        ("swarm.trainer.gpu_memory:cap_allocator", "if _driver_spills():", "if False:"),
        test_memory.test_where_the_driver_would_spill_into_host_memory_a_worker_stays_on_the_gpu,
        (AssertionError, "<= 30000000"),
    ),
    "a micro-batch that does not grow": (
        ("swarm.trainer.gpu_memory:MicroBatchGrowth.fitting", "_GROWTH * ", ""),
        partial(test_memory.test_the_micro_batch_grows_until_the_gpu_is_nearly_full, kind="cuda"),
        (AssertionError, "0.75"),
    ),
    "unfused attention": (
        ("swarm.recipes.attention:_except_on_cuda", "not key.is_cuda and ", ""),
        partial(test_memory.test_grouped_heads_keep_their_fused_attention, card=Card(), precision="fp32"),
        (AssertionError, "< 16777216"),
    ),
    "pieces of any size": (
        ("swarm.sync.pinned:HostVector.__init__", "_LARGEST_PIECE // dtype.itemsize", "40_000"),
        test_memory.test_offloaded_state_locks_no_more_than_its_size,
        (AssertionError, "3.01"),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(on, name):
    fault, test, (kind, words) = FAULTS[name]
    with pytest.raises(kind, match=words):
        test(partial(on, fault=fault))
