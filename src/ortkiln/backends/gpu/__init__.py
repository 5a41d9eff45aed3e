"""The back end for GPUs: kernels for threads and workgroups, compiled by IREE for CUDA, HIP, Vulkan and Metal."""
