"""Runs a module with the device, as in ``python -m tests.helpers.host_cuda curvgan doctor``."""

import runpy
import sys

import tests.helpers.host_cuda.installed  # noqa: F401

runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
