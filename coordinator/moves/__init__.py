"""Lost hosts, moves, draining and defragmenting."""
