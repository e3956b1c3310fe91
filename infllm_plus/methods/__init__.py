"""What a query attends to: one file for each kind of layer, and the schedule of steps that drives them."""
