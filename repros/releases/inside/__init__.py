"""Code that runs inside an environment, where it can count on the standard library alone."""
