"""The GEMM on XMX, the matrix units of Intel Arc and Max GPUs. It has been compiled for them, but never run on one."""
