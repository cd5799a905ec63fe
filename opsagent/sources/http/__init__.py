"""HTTP that ends on time, and errors that name the address, the cause and the fix."""
