"""What runs on the elected replica. Its memory is rebuilt from the store, and only once it is needed."""
