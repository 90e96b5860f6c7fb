"""The GEMM on Intel AMX, the matrix unit of Xeons since Sapphire Rapids."""
