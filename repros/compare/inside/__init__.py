"""Record one Python of a job, as the plan in the run's folder says."""
