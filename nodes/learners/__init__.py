"""The built-in learners. Users import them from `syncline.learners`."""
