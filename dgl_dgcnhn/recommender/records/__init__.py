"""The files of models, searches, updates and exports."""
