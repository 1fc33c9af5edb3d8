"""From a call to its key, and from a key to its compiled forms, whatever the backend."""
