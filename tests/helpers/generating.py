"""Runs plain functions through the code generator for CPUs."""

import torch

from curvgan._compiler.codegen.cpp.linking import program_of
from curvgan._compiler.codegen.cpp.lowering import is_supported
from curvgan._compiler.codegen.cpp.program import Operation, Segment
from curvgan._compiler.passes import choose_layouts, partition
from curvgan._compiler.passes.recording import retraced
from curvgan._compiler.passes.trace import Answer, Signature, TracedGraph


def traced(function, *inputs, vectors=0):
    """With ``vectors``, the last so many inputs and all the results belong to a second phase."""
    module = retraced(torch.func.functionalize(function), inputs, lambda _: None)
    count = len(module.graph.output_node().args[0])
    answers = {"all": Answer(1, vectors, slice(0, count), ())} if vectors else {}
    signature = Signature(len(inputs) - vectors, 0 if vectors else count, False, answers)
    return partition(
        choose_layouts(TracedGraph(module, inputs, signature, [None] * count, None, inputs[0].device, [False] * count))
    )


def generate(function, *inputs):
    trace = traced(function, *inputs)
    assert is_supported(trace.module.graph)
    return program_of(trace.module, trace.phases)


def run(program, *inputs):
    return program.start(inputs).first


def assert_as_eager(function, *inputs, tolerance=1e-11):
    program, before = generate(function, *inputs), [tensor.clone() for tensor in inputs]
    found, expected = run(program, *inputs), function(*inputs)
    run(program, *map(torch.ones_like, inputs))  # which must not reach the earlier results
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0, equal_nan=True)
    return program


def left_to_pytorch(program):
    return {
        part.operator.name().removeprefix("aten::") for part in program.phases[0].parts if isinstance(part, Operation)
    }


def work_in(program):
    return [work for part in program.phases[0].parts if isinstance(part, Segment) for work in part.work]
