"""From files to numbered, split interactions. Needs neither torch nor DGL."""
