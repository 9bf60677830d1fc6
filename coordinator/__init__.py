"""All that involves more than one shard. `replica` wires it together. Internal."""
