"""From files of any usual layout to tables with a column for each role."""
