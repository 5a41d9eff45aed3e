"""What compiled modules and the runtime agree on. Compiled models hold modules, so this is part of their format."""

CHECK_FAILED = "check failed:"  # an assertion's message, before the failure's position
STACK_BYTES = 2**18  # the most that a kernel may put on the stack
# The status is int32 numbers that start as 0: a failure's position plus 1, a count of the busy workers, and whether
# long loops should call the debug sink, in which the caller handles signals, and clears this to stop the run.
STATUS_BUSY, STATUS_SIGNALS, STATUS_LENGTH = 1, 2, 3
