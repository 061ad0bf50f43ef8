"""Updating, publishing and amending a served model."""
