"""Tests the provider and the executor under AddressSanitizer and UBSan. Run it with `./dev_me.py asan`, on Linux."""

import subprocess
import sys

from side_environment import SideEnvironment

# The sanitizer must be loaded first, and finds C++'s exceptions only in a library that is loaded with it.
PRELOADED = ("libasan.so", "libstdc++.so")
BUILD_SETTINGS = (
    "-Ccmake.build-type=RelWithDebInfo",
    "-Ccmake.define.CMAKE_C_COMPILER=gcc",
    "-Ccmake.define.CMAKE_C_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer",
)
TESTS = ("tests/provider", "tests/executor/test_runs.py", "tests/store/test_standalone.py")
# Python keeps memory until exit by design, and some tests ask for more than there is.
ASAN_OPTIONS = "detect_leaks=0:abort_on_error=1:allocator_may_return_null=1"
PYTEST_ARGUMENTS = (
    "--capture=sys",  # or a report would be lost with the captured output
    "--ignore=tests/provider/test_many_sessions.py",  # It measures memory, which the sanitizer holds back.
)


def main() -> None:
    if sys.platform != "linux":
        sys.exit("this check needs Linux and gcc")
    libraries = [subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip() for name in PRELOADED]
    environment = SideEnvironment("asan")
    environment.install(build_settings=BUILD_SETTINGS)
    variables = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": ASAN_OPTIONS, "UBSAN_OPTIONS": "print_stacktrace=1"}
    sys.exit(not environment.test(TESTS, [*PYTEST_ARGUMENTS, *sys.argv[1:]], **variables))


if __name__ == "__main__":
    main()
