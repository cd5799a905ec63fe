"""Log files of any layout, parsed once and kept in a compact form."""
