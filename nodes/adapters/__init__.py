"""Each framework's models as named numpy arrays. A framework is touched only if the user imported it."""
