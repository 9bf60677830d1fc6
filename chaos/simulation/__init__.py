"""A whole cluster in one process, on a virtual clock. One seed gives one history."""
