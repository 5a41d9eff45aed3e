"""Takes over a program's own sessions, once a trial has shown that we are right and faster.

docs/internals/auto.md follows a session through these files. Those that a program imports are kept light.
"""
