"""The CUDA runtime: NVRTC and the driver API."""
