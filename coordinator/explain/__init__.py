"""Why a request fits or does not, what would help, and how much room is left. Nothing here writes."""
