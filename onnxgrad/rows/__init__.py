"""A batch's rows: where they lie, whether they meet, and how a batch is cut."""
