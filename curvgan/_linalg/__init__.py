"""Matrix-free linear algebra on flat vectors."""
