"""The one exception for mistakes that the user can mend."""


class InputError(ValueError):
    """Bad data, flags or checkpoint. The message names the place, the cause and the way out.

    Commands print it without a traceback.
    """
