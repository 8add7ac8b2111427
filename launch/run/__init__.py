"""One run, as its launcher conducts it: the survey, the supervision, and the run's directory."""
