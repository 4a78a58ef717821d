"""tw.tune: finds the fastest schedule for a product by measuring, and stores it for the planner."""
