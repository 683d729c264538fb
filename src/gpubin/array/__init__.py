"""Strided arrays in host memory or in a WebGPU buffer. wgpu is imported only when a device is opened."""

from gpubin.array.device import DeviceArray, open_device
from gpubin.array.host import HostArray
from gpubin.array.layout import Layout

__all__ = ["DeviceArray", "HostArray", "Layout", "open_device"]
