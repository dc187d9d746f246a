"""What every method ends in: the posterior, its predictions and its file. Private."""
