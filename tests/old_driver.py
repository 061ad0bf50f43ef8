"""A GPU under driver 550 beside a CUDA 13 build: NVML counts it, and the CUDA runtime doesn't start."""

import pynvml
import torch


def install(patch=setattr):
    patch(pynvml, "nvmlInit", lambda: None)
    patch(pynvml, "nvmlShutdown", lambda: None)
    patch(pynvml, "nvmlSystemGetDriverVersion", lambda: "550.54.15")
    patch(pynvml, "nvmlDeviceGetCount", lambda: 1)
    patch(torch.version, "cuda", "13.0")
    patch(torch.cuda, "device_count", lambda: 1)
