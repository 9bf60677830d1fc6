"""The calendar on the leader: edits and reads of its windows, and the controller that acts when they start and end."""
