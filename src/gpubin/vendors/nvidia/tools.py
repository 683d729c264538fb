"""Where NVIDIA's programs are installed."""

from gpubin.vendors.listing import Tool


def cuda_tool(name: str) -> Tool:
    return Tool(
        name,
        "pip install 'gpubin[nvidia-tools]'",
        # CUDA 13's wheels share one folder, and CUDA 12's each have their own. Triton brings copies.
        in_packages=("nvidia/cu[0-9]*/bin", "nvidia/cuda_*/bin", "triton/backends/nvidia/bin"),
        in_toolkits=("$CUDA_HOME/bin", "$CUDA_PATH/bin", "/usr/local/cuda/bin", "/usr/local/cuda-*/bin"),
    )
