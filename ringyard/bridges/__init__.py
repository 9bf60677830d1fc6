"""Programs that start work on other platforms where Ringyard placed it. They use only the public client."""
