"""One file for each operation, with its checks and its launches, and the steps they share."""
