"""The second phase: decides how each op is divided among the devices."""
