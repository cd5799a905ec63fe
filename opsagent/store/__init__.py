"""What is kept between runs, in SQLite: investigations and conversations."""
