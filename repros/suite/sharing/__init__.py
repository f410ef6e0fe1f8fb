"""Cases in and out of the project: a new one, one as a standalone script, and the one that fits a message."""
