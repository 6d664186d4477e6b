"""What lies between the extension and the API: the handle, lazy frames and limits."""
