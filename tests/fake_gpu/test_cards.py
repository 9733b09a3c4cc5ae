"""Each card multiplies in a format that it has in hardware, and `swarm doctor` tells the truth about it."""

import pytest
import torch

import swarm
from swarm.cli import doctor, dry_run
from swarm.codec import cuda_driver
from swarm.options import Options
from tests.fake_gpu import jobs
from tests.fake_gpu.device import Card

ONE_STEP = {"steps": 1}
RTX_4070 = Card(name="NVIDIA GeForce RTX 4070", capability=(8, 9))
RX_6700 = Card(name="AMD Radeon RX 6700 XT", capability=(10, 3), amd_architecture="gfx1031")


@pytest.mark.parametrize(
    ("card", "built_in", "own_task"),
    [
        (Card(name="NVIDIA GeForce GTX 1080 Ti", capability=(6, 1)), "float32", "fp32"),
        (Card(name="NVIDIA GeForce GTX 1660 SUPER", capability=(7, 5)), "float32", "fp32"),
        (Card(name="NVIDIA T1000 8GB", capability=(7, 5)), "float32", "fp32"),
        (Card(name="Tesla T4", capability=(7, 5)), "float16", "fp32"),
        (Card(name="NVIDIA GeForce RTX 2060", capability=(7, 5)), "float16", "fp32"),
        (Card(name="NVIDIA GeForce RTX 5070", capability=(12, 0)), "bfloat16", "tf32"),
        (Card(name="AMD Radeon RX 5700 XT", capability=(10, 1), amd_architecture="gfx1010:xnack-"), "float32", "fp32"),
        (RX_6700, "float16", "fp32"),
        (Card(name="AMD Radeon RX 7900 XTX", capability=(11, 0), amd_architecture="gfx1100"), "bfloat16", "fp32"),
        (Card("mps", name="Apple M2"), "float32", "fp32"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_auto_precision_follows_the_card(on, card, built_in, own_task):
    text, task = (on(card, jobs.train, job, ONE_STEP) for job in ("gpt", "task"))
    assert (text.products, task.options.precision) == ({built_in}, own_task)
    assert text.warnings == task.warnings == []


def tf32_run(gpu, **options):
    report = jobs.train(gpu, lambda: jobs.wide(1), ONE_STEP | options.pop("settings", {}), **options)
    return report.products, torch.backends.cuda.matmul.allow_tf32


def test_tf32_covers_forward_and_backward_and_is_then_switched_off(on):
    assert on(Card(), tf32_run) == ({"tf32"}, False)
    assert on(Card(), tf32_run, precision="fp32") == ({"float32"}, False)
    assert on(Card(), tf32_run, settings={"up_codec": "none"}) == ({"float32"}, False)


def test_fp8_uses_the_gpus_own_products_for_any_number_of_tokens(on):
    odd = {"context": 15, "batch_size": 7}
    expected, found = on(None, jobs.train, "llama", odd), on(RTX_4070, jobs.train, "llama", odd, precision="fp8")
    assert found.warnings == []
    assert found.products == {"float8_e4m3fn", "float8_e5m2", "bfloat16"}  # the last is the head's
    assert found.losses == pytest.approx(expected.losses, rel=0.01)
    assert found.waits[-1].total() == 1


def test_fp8_on_a_card_without_it_is_ignored_with_a_warning(on):
    found = on(Card(), jobs.train, "gpt", ONE_STEP, precision="fp8")
    assert found.warnings == ["ignoring --precision fp8: this GPU has no fp8, which came with the RTX 40xx"]
    assert found.products == {"bfloat16"}


def examine(gpu, driver=None):
    cuda_driver.LIBRARY = driver or cuda_driver.LIBRARY
    machine = doctor.examine_machine(notes := doctor.Notes())
    return machine.hardware.description, machine.cuda_codec, notes.problems + notes.hints


def test_the_doctor_tries_the_cuda_codec(on):
    assert on(RTX_4070, examine) == (RTX_4070.name, True, [])
    assert on(RTX_4070, examine, "no.so")[1:] == (
        False,
        ["the codec will run on the CPU, which is slower: cannot load no.so, which comes with the NVIDIA driver"],
    )
    assert on(RX_6700, examine)[1:] == (
        False,
        ["the CUDA codec is for NVIDIA's GPUs, so with this one the codec runs on the CPU"],
    )


def estimate(gpu):
    return dry_run.estimate(swarm.Config(run_dir="run", **jobs.TEXT), 1, Options())


@pytest.mark.parametrize(("card", "name"), [(RTX_4070, RTX_4070.name), (Card("mps"), "MPS")], ids=["cuda", "mps"])
def test_a_dry_run_takes_its_step_on_the_gpu(on, card, name):
    found = on(card, estimate)
    assert found.device.endswith(name) and found.micro_batch == jobs.TEXT["batch_size"] and found.round_s > 0
