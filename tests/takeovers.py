"""Looks at sessions under `ortkiln.enable()`."""

import time

import ortkiln


def is_ours(session):
    """Asks the native session, as the program's own answers as the CPU provider would."""
    return "ortkiln" in session._sess.get_providers()


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, ortkiln.report()
        time.sleep(0.02)


def restart(**options):
    """As the program's next start would."""
    ortkiln.disable()
    ortkiln.enable(**options)


def reason():
    [row] = ortkiln.report()
    return row.reason
