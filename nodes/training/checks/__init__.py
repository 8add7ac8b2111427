"""Checks that say when the script and syncline disagree about the weights. They only ever warn."""
