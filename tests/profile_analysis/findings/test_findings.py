"""Each finding on a made-up profile that has that fault and no other."""

import pytest

from tests.profile_analysis.made import (
    ALL_REDUCE,
    GEMM,
    MIB,
    MadeTrace,
    frames,
    kinds,
    save_snapshot,
    segment,
    steady,
)


@pytest.fixture
def findings(analyze, tmp_path):
    return lambda trace: analyze(trace.save(tmp_path / "trace.json"))["findings"]


def each_step(fill, steps=8):
    """Steps of 10 ms that open with a kernel of 6 ms. `fill(trace, time)` adds what follows it."""
    trace = MadeTrace()
    for number in range(steps):
        trace.step(number, number * 10_000, 10_000)
        trace.kernel(GEMM, number * 10_000 + 10, 5990)
        fill(trace, number * 10_000 + 6000)
    return trace


def test_a_busy_gpu_gets_no_finding(findings):
    assert findings(steady()) == []


COPY = "Memcpy HtoD (Pageable -> Device)"
FAULTS = {
    "serial_copies": lambda t, at: t.kernel(COPY, at, 4000, "aten::copy_", cat="gpu_memcpy", bytes=MIB),
    "exposed_communication": lambda t, at: t.kernel(ALL_REDUCE, at, 4000, "c10d::allreduce_", stream=20),
    "hot_operator": lambda t, at: t.kernel("void cunn_SoftMaxForward<8>(float*)", at, 4000, "aten::_softmax"),
    "fp32_compute": lambda t, at: t.kernel("ampere_sgemm_128x64_nn", at, 4000),
    "memory_bound": lambda t, at: [
        t.kernel(f"nchwToNhwcKernel<{n}>", at + 2000 * n, 2000, f"aten::op{n}") for n in (0, 1)
    ],
    "launch_overhead": lambda t, at: [
        t.kernel("elementwise_kernel", at + 40 * n, 2, "aten::add") for n in range(1, 100)
    ],
    "input_starvation": lambda t, at: t.host(
        "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", at, 4000
    ),
    "allocator_stalls": lambda t, at: t.host("cudaMalloc", at, 4000, "cuda_runtime"),
    "driver_stalls": lambda t, at: t.host("cuModuleLoadData", at, 4000, "cuda_driver"),
    "cpu_bound": lambda t, at: t.host("aten::sort", at, 4000),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_each_fault_is_found_alone_with_its_cost(findings, kind):
    (finding,) = findings(each_step(FAULTS[kind]))
    assert finding["kind"] == kind and finding["advice"] and finding["evidence"]
    # Half precision is 16 times as fast on an A100; the others can go altogether.
    assert finding["cost_ratio"] == pytest.approx(0.375 if kind == "fp32_compute" else 0.4, abs=0.03)


def test_what_compute_hides_costs_nothing(findings):
    def overlapped(trace, at):
        trace.kernel(GEMM, at, 4000, launched=at - 30)
        trace.kernel(COPY, at, 4000, "aten::copy_", at - 20, "gpu_memcpy", 8)
        trace.kernel(ALL_REDUCE, at, 4000, "c10d::allreduce_", at - 10, stream=20)
        trace.host("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", at, 3900)

    assert findings(each_step(overlapped)) == []


@pytest.mark.parametrize(("rows", "bound", "slow"), [(4096, "compute", False), (1, "memory", True)])
def test_shapes_tell_what_limits_a_matrix_product(analyze, tmp_path, rows, bound, slow):
    trace = MadeTrace()
    inputs = {"Input Dims": [[rows, 4096], [4096, 4096]], "Input type": ["c10::BFloat16"] * 2}
    trace.kernel(GEMM, 10, 600, inputs=inputs, **{"est. achieved occupancy %": 25})
    document = analyze(trace.save(tmp_path / "trace.json"))
    (kernel,) = document["ranks"][0]["top_kernels"]
    assert (kernel["bound"], kernel["bound_basis"], kernel["occupancy_ratio"]) == (bound, "shapes", 0.25)
    assert kernel["efficiency_ratio"] == pytest.approx(0.027 if slow else 0.734, abs=0.001)
    assert kinds(document) == ["hot_operator"] * slow


def test_a_burst_of_cuda_malloc_is_traced_to_python(analyze, tmp_path):
    trace = steady()
    trace.host("train.py(3): main", 0, 8000, "python_function")
    trace.host("train.py(40): pad_batch", 2100, 500, "python_function")
    for index in range(4):
        trace.host("cudaMalloc", 2110 + 100 * index, 50, "cuda_runtime")
    (burst,) = analyze(trace.save(tmp_path / "trace.json"))["ranks"][0]["malloc_bursts"]
    assert (burst["calls"], burst["total_us"]) == (4, 200)
    assert burst["stack"] == [
        {"file": "train.py", "line": 40, "function": "pad_batch"},
        {"file": "train.py", "line": 3, "function": "main"},
    ]


def test_a_communication_spike_is_an_outlier(analyze, tmp_path):
    trace, start = MadeTrace(), 0
    for number in range(10):
        comm_us = 9000 if number == 6 else 200 + number
        trace.step(number, start, 5020 + comm_us)
        trace.kernel(GEMM, start + 10, 5000)
        trace.kernel(ALL_REDUCE, start + 5010, comm_us, "c10d::allreduce_", stream=20)
        start += 5020 + comm_us
    (outlier,) = (
        s for s in analyze(trace.save(tmp_path / "trace.json"))["ranks"][0]["steps"] if s["outlier"]
    )
    assert (outlier["step"], outlier["reasons"]) == (6, ["slow", "comm_spike"])
    assert ALL_REDUCE in [difference["name"] for difference in outlier["differences"]]


@pytest.mark.parametrize(
    ("losses", "spikes"),
    [
        ([9, 4, 2, 1.2, 0.9, 0.8, 0.7, 0.7], []),
        ([2, 2.2, 1.8, 2.1, 1.9, 2.3, 1.7, 2], []),
        ([2, 1.9, 1.8, 1.7, 8, 1.7, 1.6, 1.5], [4]),
    ],
)
def test_a_loss_spike_is_told_from_descent_and_noise(analyze, tmp_path, losses, spikes):
    steps = analyze(steady(loss=dict(enumerate(losses))).save(tmp_path / "trace.json"))["ranks"][0]["steps"]
    assert [step["step"] for step in steps if step["outlier"]] == spikes


@pytest.mark.parametrize("bounded", [False, True])
def test_a_queue_of_fixed_length_is_no_leak(findings, bounded):
    trace = steady()
    for number in range(8):
        trace.memory(number * 1000 + 50, MIB, 100 + number)
        if bounded:
            trace.memory(number * 1000 + 60, -MIB, number)
    assert [finding["kind"] for finding in findings(trace)] == ["leak"] * (not bounded)


def test_a_snapshot_shows_a_leak_by_its_repeating_history(analyze, tmp_path):
    actions = []
    for step in range(6):
        for address, owner in ((1, "forward"), (2, "backward"), (100 + step, "remember")):
            actions.append({"action": "alloc", "addr": address * MIB, "size": MIB, "frames": frames(owner)})
        actions += [
            {"action": f"free_{stage}", "addr": address * MIB, "size": MIB}
            for address in (1, 2)
            for stage in ("requested", "completed")
        ]
    document = analyze(
        save_snapshot(tmp_path / "s.pickle", [segment(100 * MIB, *[(1, "remember")] * 6)], actions)
    )
    assert kinds(document) == ["leak"] and "remember (/job/train.py:10)" in document["findings"][0]["summary"]
    (growth,) = document["memory"][0]["growth"]
    assert (growth["bytes"], [frame["function"] for frame in growth["stack"]]) == (
        6 * MIB,
        ["linear", "remember"],
    )


def test_split_segments_are_fragmentation_and_free_ones_are_not(analyze, tmp_path):
    split = [segment(n << 30, (10, "keep"), (190, None)) for n in range(4)]
    whole = [segment(0, (40, "keep")), segment(1 << 30, (760, None))]
    failure = {"action": "oom", "size": 500 * MIB, "device_free": MIB, "frames": frames("attend")}
    document = analyze(save_snapshot(tmp_path / "split.pickle", split, [failure]))
    assert (
        kinds(document) == ["out_of_memory", "fragmentation"]
        and "attend" in document["findings"][0]["summary"]
    )
    assert document["findings"][1]["max_gain_bytes"] == 760 * MIB
    assert kinds(analyze(save_snapshot(tmp_path / "whole.pickle", whole))) == []


@pytest.mark.parametrize(
    ("name", "element", "time_us", "speedup"),
    [
        ("ampere_sgemm_128x64_nn", "float", 7830, 16),
        ("cutlass_80_tensorop_s1688gemm_128x128_32x3_nn_align4", "float", 979, 2),
        ("cutlass_80_tensorop_d884gemm_64x64_16x4_nn_align1", "double", 7830, None),
    ],
)
def test_a_product_near_the_peak_of_its_own_precision_is_not_hot(
    analyze, tmp_path, name, element, time_us, speedup
):
    trace = MadeTrace()
    trace.kernel(name, 10, time_us, inputs={"Input Dims": [[4096, 4096]] * 2, "Input type": [element] * 2})
    document = analyze(trace.save(tmp_path / "trace.json"))
    assert kinds(document) == ["fp32_compute"] * bool(speedup)
    for finding in document["findings"]:
        assert document["ranks"][0]["top_kernels"][0]["efficiency_ratio"] == pytest.approx(0.9, abs=0.001)
        assert finding["evidence"]["half_precision_speedup"] == pytest.approx(speedup)
        assert ("allow TF32" in finding["advice"][-1]) == (speedup == 16)


def test_an_embedding_lookup_of_fbgemm_is_no_matrix_product(findings):
    lookup = "void split_embedding_forward_kernel<float, float>(fbgemm_gpu::FixedDivisor)"
    (finding,) = findings(steady(name=lookup, operator="fbgemm::split_embedding_codegen_lookup"))
    assert finding["kind"] == "hot_operator" and "multiples of 8" not in " ".join(finding["advice"])


def test_a_recurrent_layer_is_the_work_itself(findings):
    trace = MadeTrace()
    for number in range(8):
        trace.step(number, number * 1000, 1000)
        trace.host("aten::mkldnn_rnn_layer_backward", number * 1000 + 10, 980)
    assert findings(trace) == []


def test_a_stall_in_cuda_free_is_not_blamed_on_a_quick_cuda_malloc(findings):
    def fill(trace, at):
        trace.host("train.py(9): pad_batch", at, 100, "python_function")
        trace.host("cudaMalloc", at + 10, 50, "cuda_runtime")
        trace.host("train.py(20): tidy_up", at + 200, 3700, "python_function")
        trace.host("cudaFree", at + 210, 3600, "cuda_runtime")

    (finding,) = findings(each_step(fill))
    assert "tidy_up" in finding["summary"] and finding["evidence"]["call"] == "cudaFree"
