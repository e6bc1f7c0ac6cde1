"""The error that a command raises for its user."""


class UserError(Exception):
    """Something the user can put right. It is printed as one plain line, with exit code 2."""
