"""`python -m ringyard` is the same as the `ringyard` command."""

from ringyard.cli.main import main

if __name__ == "__main__":
    main()
