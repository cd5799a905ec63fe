"""The service layer, which the command line, the server and the Python API call."""
