"""Clocks, throttle reasons and other users of a GPU. NVML is only read, never set."""

from __future__ import annotations

from typing import Any

from latpred.collectors.timing.sampling import Clock

# The bits of nvmlClocksEventReasons.
REASONS = {
    0x1: "idle",
    0x2: "application_clocks",
    0x4: "power_cap",
    0x8: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal",
    0x40: "hw_thermal",
    0x80: "power_brake",
    0x100: "display_clocks",
    0x200: "board_limit",
    0x400: "reliability",
}
_BUSY_PERCENT = 10


class Monitor:
    """One GPU's readings, each None where NVML cannot give it. `problem` says if it gives none."""

    def __init__(self, uuid: str) -> None:
        self.problem: str | None = None
        self._nvml: Any = None
        self._handle = self._board = None
        try:
            import pynvml
        except ImportError:
            self.problem = "nvidia-ml-py is not installed (pip install nvidia-ml-py)"
            return
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            self.problem = f"NVML did not start ({error})"
            return
        self._nvml = pynvml
        # NVML's indices ignore CUDA_VISIBLE_DEVICES. torch gives the UUID without its prefix.
        self._handle = self._board = self._ask("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}")
        if self._handle is None:
            # A slice has its own processes, but its board's clocks.
            self._handle = self._ask("nvmlDeviceGetHandleByUUID", f"MIG-{uuid}")
            self._board = self._ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", self._handle)
        if self.clock() is None:
            self.problem = f"NVML gives no clock for the device with UUID {uuid}"

    def _ask(self, function: str, *args: Any) -> Any:
        if not hasattr(self._nvml, function) or any(arg is None for arg in args):
            return None
        try:
            return getattr(self._nvml, function)(*args)
        except self._nvml.NVMLError:
            return None

    def _sm_clock(self, function: str) -> int | None:
        mhz: int | None = self._ask(function, self._board, getattr(self._nvml, "NVML_CLOCK_SM", 0))
        return mhz

    def clock(self) -> Clock | None:
        sm_mhz = self._sm_clock("nvmlDeviceGetClockInfo")
        if sm_mhz is None:
            return None
        bits = self._ask("nvmlDeviceGetCurrentClocksEventReasons", self._board)
        if bits is None:  # its name in older drivers
            bits = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons", self._board) or 0
        reasons = tuple(name for bit, name in REASONS.items() if bits & bit)
        return Clock(sm_mhz, self._sm_clock("nvmlDeviceGetMaxClockInfo") or 0, reasons)

    def driver_version(self) -> str | None:
        version = self._ask("nvmlSystemGetDriverVersion")
        return None if version is None else str(version)

    def power_limit_w(self) -> float | None:
        milliwatts = self._ask("nvmlDeviceGetEnforcedPowerLimit", self._board)
        return milliwatts / 1e3 if milliwatts else None

    def load_percent(self) -> int:
        """How busy the GPU has just been, or 0 if hardly. Ask before running anything on it."""
        rates = self._ask("nvmlDeviceGetUtilizationRates", self._handle)
        return int(rates.gpu) if rates is not None and rates.gpu >= _BUSY_PERCENT else 0

    def other_processes(self) -> int:
        """Ask once this process has a context. In a container NVML's PIDs are not ours to match."""
        running = self._ask("nvmlDeviceGetComputeRunningProcesses", self._handle)
        return max(len(running or ()) - 1, 0)
