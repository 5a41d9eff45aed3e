"""What compiled GPU modules and the runtime agree on. Compiled models hold modules, so this is part of their format."""

# Kernels count in int32, since GPUs divide int64 slowly and SPIR-V indexes with 32 bits. The rest is room to overshoot.
MOST_ELEMENTS = 2 * 10**9

# Mesa's software driver silently ends a thread's loops after 65,535 iterations in all. A few are not counted.
FEWEST_ITERATIONS = 65000

# The failures of the checks that keep a run within the device's limits.
TOO_LARGE, TOO_LONG = -1, -2
LIMITS = {
    TOO_LARGE: f"a tensor has more than {MOST_ELEMENTS:,} elements, or on Vulkan 4 GiB, which is too large for {{}}",
    TOO_LONG: f"a thread would loop more than {FEWEST_ITERATIONS:,} times, which the driver of {{}} cuts short",
}
