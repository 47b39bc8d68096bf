"""Every kernel compiles for every supported card, with the properties that speed and replay depend on."""

import json
import os
import re
import subprocess
import sys

import pytest
from support.pocket import ROOT

LAUNCHED = {
    name
    for path in (ROOT / "cogmill/kernels/triton").glob("*.py")
    for name in re.findall(r"launch\(\s*(_\w+),", path.read_text())
}
PRODUCTS = ("_packed", "_plain", "_dense", "_packed_experts", "_plain_experts")
ON_EACH_CARD = pytest.mark.parametrize(
    "capability", [90, *(pytest.param(other, marks=pytest.mark.other_cards) for other in (80, 86, 89, 100))]
)


def run(script, *arguments):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", f"support.{script}", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@ON_EACH_CARD
def test_kernels_compile_ahead_of_time(capability):
    done = run("compile_kernels", capability)
    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads(done.stdout)
    assert {kernel["name"] for kernel in report["kernels"]} == LAUNCHED
    for kernel in report["kernels"]:
        assert kernel["shared"] <= report["limit"], kernel
        assert not kernel["float_atomics"], kernel
        assert kernel["waits"] == (capability >= 90), kernel
        assert not (kernel["waits"] and kernel["writes_early"]), kernel  # or prefetches: its inputs are not there yet
        if kernel["name"] in (*PRODUCTS, "_attend", "_flash"):
            assert kernel["prefetches"], kernel
            assert kernel["stack"] == 0 or capability == 100, kernel  # which is supported, but not tuned for
            # Any other width regroups the inputs, and so changes the sums. A family's attention has only one form.
            assert set(kernel["k_widths"]) <= {"2"} or kernel["of_a_family"], kernel
    assert not [kernel for kernel in report["kernels"] if kernel["of_a_family"] and kernel["stack"]]
    if capability != 90:  # Hopper does take two, with the same bits: see test_a_row_has_the_same_bits_at_any_height
        assert_the_size_of_a_batch_picks_no_matrix_instruction(report["kernels"])


def assert_the_size_of_a_batch_picks_no_matrix_instruction(kernels):
    products = [kernel for kernel in kernels if kernel["name"] in (*PRODUCTS, "_shrink", "_expand")]
    assert len({kernel["constants"]["BM"] for kernel in products}) >= 4
    for ranks in (None, "16", "64"):  # `_shrink` has one tile for prompts and one for decoding, whatever the batch
        assert len({tuple(one["instructions"]) for one in products if one["constants"].get("BR") == ranks}) == 1


def test_a_load_compiles_on_threads_all_that_its_steps_launch():
    done = run("compile_at_start")
    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads(done.stdout)
    of_other_models = {"_flash", "_embed", "_convolve", "_scan", "_finish", "_weigh"}
    assert set(report["compiled"]) == LAUNCHED - of_other_models
    assert sorted(report["launchers"]) == sorted(report["compiled"])
    assert {name.rpartition("_")[0] for name in report["threads"]} == {"cogmill-compile"}
    assert not report["late"] and not report["broken"]
