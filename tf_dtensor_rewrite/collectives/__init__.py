"""Abstract collectives, their cost, the reshard planner, and the back ends that lower them."""
