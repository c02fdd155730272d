"""The errors that users can act on."""


class UserError(Exception):
    """A fault in the settings, the input or the cluster. The message names cause and cure."""
