"""The commands for accelerators run, and would notice a fault."""

import pathlib
import subprocess
import sys

import pytest
from networks import needs_keras_3
from support import FRAMEWORKS, python

ROOT = pathlib.Path(__file__).parents[2]


@pytest.mark.skipif("jax" not in FRAMEWORKS, reason="it takes JAX where there is any")
def test_the_accelerator_command_checks_and_times_on_a_cpu():
    command = [sys.executable, "-m", "benchmarks", "accelerator", "--device=cpu", "--peers="]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=480)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert done.stdout.count("| passed |") == 17 and done.stdout.count("| fedstate | cpu |") == 4


@needs_keras_3
def test_its_checks_notice_a_wrong_result_and_an_array_on_the_host():
    code = """
        import numpy as np
        from benchmarks.accelerator import checks
        from fedstate.state import nests
        device = checks.Device("cpu")
        place = device.place
        device.place = lambda nest: place(nests.map_leaves(lambda x: x * 1.01, nest))
        print(round(checks.rule_error("mean", device), 3))
        try:
            device.require_there("it", [np.ones(2), *place([np.ones(2, "f4")])])
        except AssertionError as error:
            print(str(error)[:12])
    """
    assert python(code, cwd=ROOT) == "0.01\nit: 1 arrays\n"


PROGRAM = """
%fused (p: f32[100,10], i: s32[]) -> f32[1,10] {
  %p = f32[100,10]{1,0} parameter(0)
  %i = s32[] parameter(1)
  ROOT %row = f32[1,10]{1,0} dynamic-slice(%p, %i, %i), dynamic_slice_sizes={1,10}
}

%body (t: (f32[100,10], s32[])) -> f32[1,10] {
  %t = (f32[100,10]{1,0}, s32[]) parameter(0)
  %x = f32[100,10]{1,0} get-tuple-element(%t), index=0
  %n = s32[] get-tuple-element(%t), index=1
  ROOT %f = f32[1,10]{1,0} fusion(%x, %n), kind=kLoop, calls=%fused
}

ENTRY %main (a: bf16[8]) -> bf16[8] {
  %a = bf16[8]{0} parameter(0)
  %counted = () while(%a), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %open = () while(%a), condition=%c, body=%body
  ROOT %twice = bf16[8]{0} add(%a, %a)
}
"""


def test_the_survey_counts_loops_slices_and_host_checks():
    code = """
        import sys, benchmarks.survey.counting as counting
        print(*counting.Program(sys.argv[1], 5).counts())
    """
    # A turn reads a row of 40 bytes and an index, and writes the row. The sum moves 3 x 16 bytes.
    assert python(code, PROGRAM, cwd=ROOT).split() == [*map(str, [3 + 5 * 2 + 1, 8 * 84 + 48, 5])]
