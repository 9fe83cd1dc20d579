"""What a net computes and how convgen would run it, as a report and as a page."""
