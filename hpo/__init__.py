"""Running a study: the commands, the supervisor and its workers, the sampler and pruner."""
