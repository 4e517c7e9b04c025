"""A durable queue of studies and trainings, with the coordinator and executors that run them."""
