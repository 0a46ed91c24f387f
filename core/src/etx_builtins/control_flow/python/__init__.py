"""Capture Python's own ``if``, ``for`` and ``while`` on a tensor's value.

Tracing knows no values, so it cannot say which way such a decision goes. The module that makes it is called again for
each answer, and what follows each answer becomes one side of a ``cond``. A loop is one decision for each step.
"""
