from repros.releases.environments import Environments, Options


def opened(version, needs=(), device=None, **options):
    environments = Environments(Options(**options))
    environments.device = device or environments.device
    return environments.open(environments.recipe(environments.one_torch(version), needs))
