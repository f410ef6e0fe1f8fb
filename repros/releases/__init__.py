"""Run a subject on other releases of a package: `matrix` on each of them, `bisect` to find where it changed.

A **subject** is a case or a user's command. An **environment** is a venv that holds one release, and a **probe** is all
the runs of a bisection on one release. This package never imports torch.
"""
