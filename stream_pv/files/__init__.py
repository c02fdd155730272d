"""Reading events and labels from files, and writing results to them."""
