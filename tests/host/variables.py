import os


def with_python_path(variables, *folders):
    """`folders` go ahead of PYTHONPATH, through which this host may find every dependency."""
    given = [os.path.abspath(each) for each in variables.get("PYTHONPATH", "").split(os.pathsep) if each]
    return {**variables, "PYTHONPATH": os.pathsep.join([*map(str, folders), *given])}
