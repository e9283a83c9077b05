"""From a model to a plan and programs: capture, passes and sharding, then the planner."""
