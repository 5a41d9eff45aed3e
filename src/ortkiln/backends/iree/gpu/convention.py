"""What compiled GPU modules and the runtime agree on. Compiled models hold modules, so this is part of their format."""

# Kernels count in int32, since GPUs divide int64 slowly and SPIR-V indexes with 32 bits. The rest is room to overshoot.
MOST_ELEMENTS = 2 * 10**9

# Mesa's software driver silently ends a thread's loops after 65,535 iterations in all. A few are not counted.
FEWEST_ITERATIONS = 65000

# Messages of the assertions that keep a run within the device's limits.
TOO_LARGE = "tensor too large"
TOO_LONG = "loop too long"

# The status is memory that both sides reach. It starts as the CPU's, then holds the sizes that the host is reading.
SIZES_OFFSET = 16
