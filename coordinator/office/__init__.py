"""What the coordinator alone keeps in memory. All of it is rebuilt from the store, and only once it is needed."""
