"""What can befall the shop. Each says what happens, and never what a diagnosis should be."""
