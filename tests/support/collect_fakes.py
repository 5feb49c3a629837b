"""Stand-ins for CUDA, its profiler and NVML, and faults to plant in a real worker process."""

import ctypes
import itertools
import json
import os
import platform
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

H100 = {"name": "NVIDIA H100 80GB HBM3", "sms": 132, "capability": (9, 0), "uuid": "aaaa"}
L4 = {"name": "NVIDIA L4", "sms": 58, "capability": (8, 9), "uuid": "bbbb"}
SLICE = {"name": "NVIDIA A100 80GB PCIe", "sms": 14, "capability": (8, 0), "uuid": "cccc"}

KERNEL_US = 12.0
MEMSET_US = 2.0
FLUSH_US = 900.0
EVENT_MS = 0.02


def in_workers(monkeypatch, tmp_path, call):
    """Make every worker that this test starts run `collect_fakes.<call>` first."""
    hooks = tmp_path / "hooks"
    hooks.mkdir(exist_ok=True)
    (hooks / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'latpred.collectors.workers.serve' in sys.orig_argv:\n"
        f"    sys.path.append({str(Path(__file__).parent)!r})\n"
        "    import collect_fakes\n"
        f"    collect_fakes.{call}\n"
    )
    monkeypatch.syspath_prepend(hooks)
    monkeypatch.setenv("PYTHONPATH", str(hooks), prepend=os.pathsep)


def write_sweep(tmp_path, text):
    path = tmp_path / "sweep.toml"
    path.write_text(text)
    return path


def relu_sweep(tmp_path, sizes):
    return write_sweep(tmp_path, f"[[grid]]\nop = 'relu'\ndtype = 'fp32'\nnumel = {list(sizes)}")


def wait_until(condition, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _raises(text):
    def refuse(torch):
        raise RuntimeError(text)

    return refuse


# By the size at which a faulty worker's relu refuses so.
REFUSALS = {
    910: lambda torch: torch._grouped_mm_of_a_later_release,
    911: _raises("CUDA error: HIPBLAS_STATUS_NOT_SUPPORTED when calling hipblasLtMatmul"),
    912: _raises("strides should be multiple of 16 bytes"),
    913: _raises("GET was unable to find an engine to execute this computation"),
    914: _raises(f"Cannot write /home/ada/.cache/kernel.bin on {platform.node()}"),
}


def plant_faults(folder):
    """relu misbehaves at certain sizes. Each call leaves `<numel>.<pid>` in `folder`."""
    import torch

    from latpred.collectors.timing import sampling

    sampling._MAX_SAMPLING_S = 0.0
    real, timed_calls = torch.nn.functional.relu, itertools.count()

    def relu(x):
        numel = x.numel()
        Path(folder, f"{numel}.{os.getpid()}").touch()
        if numel == 901:
            ctypes.string_at(0)
        if numel == 902:
            os.kill(os.getpid(), signal.SIGKILL)
        if numel == 903:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nAdvice.")
        if numel == 904:
            torch.empty(2**60, dtype=torch.uint8)
        if numel == 905:
            return x.abs()
        if numel == 906:
            x[torch.tensor([10**9], device=x.device)].item()  # on a GPU, a device-side assert
        if numel == 907:
            x.new_empty(2**40)
        if numel == 908 and torch.autograd._profiler_enabled():
            os.kill(os.getpid(), signal.SIGKILL)  # passes its check, and dies while it is timed
        if numel in REFUSALS:
            REFUSALS[numel](torch)
        if numel == 915 and torch.autograd._profiler_enabled() and next(timed_calls) == 2:
            raise RuntimeError(
                "No available kernel. Aborting execution."
            )  # in the middle of its samples
        while numel >= 990 and not Path(folder, "go").exists():
            time.sleep(0.05)
        print("libraries may print")
        return real(x)

    torch.nn.functional.relu = relu


def calls(folder):
    """The (numel, pid) of each relu that a faulty worker has started."""
    return [tuple(map(int, path.name.split("."))) for path in Path(folder).glob("*.*")]


def fake_nvml(cards, *, load=0, processes=1, reasons=0, lacks=()):
    """Only functions that nvidia-ml-py really has, with its real constants and errors."""
    import pynvml as real

    def by_uuid(uuid):
        if uuid not in cards:
            raise real.NVMLError(real.NVML_ERROR_NOT_FOUND)
        return uuid

    def sm_clock(handle, kind):
        if kind != real.NVML_CLOCK_SM or handle.startswith("MIG-"):
            raise real.NVMLError(real.NVML_ERROR_INVALID_ARGUMENT)
        return cards[handle]

    def not_found(*args):
        raise real.NVMLError(real.NVML_ERROR_FUNCTION_NOT_FOUND)

    functions = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda handle: cards[handle],
        "nvmlDeviceGetClockInfo": sm_clock,
        "nvmlDeviceGetMaxClockInfo": lambda handle, kind: 1980,
        "nvmlDeviceGetCurrentClocksEventReasons": lambda handle: reasons,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda handle: reasons,
        "nvmlSystemGetDriverVersion": lambda: "999.1",
        "nvmlDeviceGetEnforcedPowerLimit": lambda handle: 700_000,
        "nvmlDeviceGetUtilizationRates": lambda handle: real.c_nvmlUtilization_t(gpu=load),
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: [object()] * processes,
    } | dict.fromkeys(lacks, not_found)
    assert all(hasattr(real, name) for name in functions)
    return SimpleNamespace(NVMLError=real.NVMLError, NVML_CLOCK_SM=real.NVML_CLOCK_SM, **functions)


def _add_kernels(path):
    """Give each outermost op of a real CPU trace a launch and a kernel, as CUPTI would."""
    trace = json.loads(Path(path).read_text())
    ops = sorted((e for e in trace["traceEvents"] if e.get("cat") == "cpu_op"), key=_outer_first)
    busy_until = 0
    for number, op in enumerate(ops, 1):
        if op["ts"] < busy_until:
            continue
        busy_until = op["ts"] + op["dur"]
        flush = op["name"] in ("aten::sum", "aten::view", "aten::bitwise_or_")
        shape = {"grid": [4, 2, 1], "block": [128, 1, 1], "registers per thread": 40}
        args = {"correlation": number}
        if op["name"] == "aten::zero_":
            memset = {"ph": "X", "cat": "gpu_memset", "name": "Memset", "dur": MEMSET_US}
            launch = {"ph": "X", "cat": "cuda_runtime", "dur": 1}
            trace["traceEvents"] += [e | {"ts": op["ts"], "args": args} for e in (launch, memset)]
            continue
        trace["traceEvents"] += [
            {"ph": "X", "cat": "cuda_runtime", "ts": op["ts"], "dur": 1, "args": args},
            {"ph": "X", "cat": "kernel", "name": f"{op['name']}_kernel", "ts": op["ts"] + 5e4}
            | {"dur": FLUSH_US if flush else KERNEL_US, "args": args | shape},
        ]
    Path(path).write_text(json.dumps(trace))


def _outer_first(op):
    return op["ts"], -op["dur"]


def fake_cuda(cards, *, profiler_works=True, patch=setattr, **nvml):
    """A machine with these GPUs, whose tensors live on the CPU. Returns the log of stream calls."""
    import torch

    from latpred.collectors.timing import devices, peaks
    from latpred.collectors.timing import nvml as monitor_module

    log = []
    real_profile = torch.profiler.profile

    class Profile(real_profile):
        def __init__(self, activities):
            assert torch.profiler.ProfilerActivity.CUDA in activities
            super().__init__(activities=[torch.profiler.ProfilerActivity.CPU])

        def export_chrome_trace(self, path):
            super().export_chrome_trace(path)
            if profiler_works:
                _add_kernels(path)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            log.append("record")

        def elapsed_time(self, end):
            assert log[-1] == "synchronize"
            return EVENT_MS

    def properties(ordinal):
        card = cards[ordinal]
        major, minor = card["capability"]
        sizes = {"total_memory": 10 * 2**30, "L2_cache_size": 2**18}
        return SimpleNamespace(
            name=card["name"],
            uuid=card["uuid"],
            multi_processor_count=card["sms"],
            major=major,
            minor=minor,
            gcnArchName=card.get("architecture"),
            **sizes,
        )

    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: len(cards),
        "get_device_properties": properties,
        "set_device": lambda ordinal: log.append(f"set_device {ordinal}"),
        "synchronize": lambda: log.append("synchronize"),
        "empty_cache": lambda: None,
        "mem_get_info": lambda: (2**30, 10 * 2**30),
        "_sleep": lambda cycles: log.append("stall"),
        "Event": Event,
    }.items():
        assert hasattr(torch.cuda, name)
        patch(torch.cuda, name, stand_in)
    if "architecture" in cards[0]:
        patch(torch.version, "hip", "6.4")
    patch(torch.profiler, "profile", Profile)
    patch(devices.Cuda, "torch_device", torch.device("cpu"))
    patch(peaks, "GEMM_SIZES", (128,))
    patch(peaks, "STREAM_BYTES", 2**20)

    clocks = {f"GPU-{card['uuid']}": 1900 + ordinal for ordinal, card in enumerate(cards)}
    stand_in, real_monitor = fake_nvml(clocks, **nvml), monitor_module.Monitor

    def monitor(uuid):
        real, sys.modules["pynvml"] = sys.modules["pynvml"], stand_in
        try:
            return real_monitor(uuid)
        finally:
            sys.modules["pynvml"] = real

    patch(monitor_module, "Monitor", monitor)
    return log
