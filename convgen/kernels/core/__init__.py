"""What the families share: tasks, tensors, plans and the cost model."""
