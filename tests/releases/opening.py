import os
import sys
from importlib import metadata

from repros.releases.environments import Environments, Options


def opened(version, needs=(), device=None, **options):
    environments = Environments(Options(**options))
    environments.device = device or environments.device
    return environments.open(environments.one_torch(version), needs)


def contents(version, needs=(), **options):
    with opened(version, needs, **options) as environment:
        return environment.distributions


def handover(condition):
    """The source of a stub torch that gives way to the installed one where `condition` holds."""
    return f"""import os, sys
if {condition}:
    del sys.modules["torch"]
    sys.path += {[path for path in sys.path if os.path.isabs(path)]!r}
    sys.path.insert(0, {str(metadata.distribution("torch").locate_file(""))!r})
    import torch"""
