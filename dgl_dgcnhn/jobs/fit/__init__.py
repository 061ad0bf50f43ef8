"""`fit`: from a log to the best model that a time budget allows, with its proof."""
