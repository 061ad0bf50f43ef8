"""From parts to a finished run."""
