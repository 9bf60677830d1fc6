"""`ringyard doctor`: ask what was named on the command line, and judge the answers."""
