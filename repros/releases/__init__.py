"""Other versions of a package: the index, environments, the matrix and bisection. Never imports torch."""
