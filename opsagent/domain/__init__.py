"""The data types that all the other layers share. Start with `evidence` and `report`."""
