"""What runs on every replica: submit, release, read and edit."""
