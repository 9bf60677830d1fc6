"""The holistic pass: the whole queue against all free hosts, under one cost function. Pure, and the same every time."""
