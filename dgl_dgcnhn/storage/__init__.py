"""Files and folders: records, arrays, locks, and replacing in one step."""
