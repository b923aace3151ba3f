"""What users hold and call: sharded values, variables and partitioned functions."""
